"""The user's training command, as far as it can be read without loading its launcher."""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from autotune.spec.errors import BadInput

EXAMPLE = "autotune run --gpus 2 -- python train.py --deepspeed ds.json"
_LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate.commands.launch": "accelerate",
}
_PYTHON_OPTIONS_WITH_A_VALUE = ("-W", "-X")


@dataclass(frozen=True)
class Command:
    launcher: str  # "python" where there is none
    words: list[str]  # after the launcher's name
    environment: dict[str, str]


def parse_words(given: object) -> list[str]:
    try:
        words = shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise BadInput(f"{error}. Write it as a list of words.") from None
    if not isinstance(words, list | tuple) or not words or any(isinstance(word, dict | list) for word in words):
        raise BadInput("must be a list of words, like [python, train.py, --deepspeed, ds.json].")
    return [str(word) for word in words]


def read_command(words: list[str]) -> Command:
    rest, environment = words[words[0] == "env" :], {}
    while rest and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", rest[0], re.DOTALL)):
        environment[assignment[1]], rest = assignment[2], rest[1:]
    if "CUDA_VISIBLE_DEVICES" in environment:
        raise BadInput("command: trials get their GPUs from the tuner. Put CUDA_VISIBLE_DEVICES before `autotune`.")
    program = Path(rest[0]).name if rest else ""
    if program in ("deepspeed", "ds", "torchrun"):
        return Command("torchrun" if program == "torchrun" else "deepspeed", rest[1:], environment)
    if program == "accelerate-launch" or [program, *rest[1:2]] == ["accelerate", "launch"]:
        return Command("accelerate", rest[1 + (program == "accelerate") :], environment)
    if re.fullmatch(r"python[\d.]*", program):
        _check_interpreter(rest[0])
        rest = _without_python_options(rest[1:])
    elif not program.endswith(".py"):
        raise BadInput(
            f"command: '{program}' is not python, deepspeed, torchrun or accelerate launch. "
            f"Give the line that starts your training, as in: {EXAMPLE}"
        )
    if rest[:1] == ["-m"] and rest[1:] and rest[1] in _LAUNCHER_MODULES:
        return Command(_LAUNCHER_MODULES[rest[1]], rest[2:], environment)
    if not rest or rest[0] == "-c" or rest == ["-m"]:
        raise BadInput(f"command: names no script. Write it like: {EXAMPLE}")
    if rest[0] != "-m":
        check_script(rest[0])
    return Command("python", rest, environment)


def check_script(path: str) -> None:
    if not Path(path).is_file():
        raise BadInput(f"command: there is no file '{path}' in {Path.cwd()}. Run this where you run your training.")


def _check_interpreter(program: str) -> None:
    """A script shares its process with the observer, so it runs in the tuner's environment."""
    folder = Path(program).absolute().parent
    if "/" in program and folder.resolve() != Path(sys.executable).parent.resolve():
        raise BadInput(
            f"command: {program} belongs to another environment than the tuner. "
            f"Install deepspeed-autotune there, and run `{program} -m autotune run`."
        )


def _without_python_options(words: list[str]) -> list[str]:
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
        if joined := re.fullmatch(r"-[a-ln-zB-V]*m(.*)", words[0]):  # as in -um train, or -mtrain
            return ["-m", *filter(None, [joined[1]]), *words[1:]]
        words = words[1 + (words[0] in _PYTHON_OPTIONS_WITH_A_VALUE) :]
    return words
