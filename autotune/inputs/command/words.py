"""The user's training command, as far as it can be read without loading its launcher."""

import re
import shlex
import sys
from pathlib import Path

from autotune.spec.errors import BadInput
from autotune.spec.workload import Command

EXAMPLE = "autotune run --gpus 2 -- python train.py --deepspeed ds.json"
_LAUNCHER_PROGRAMS = {
    "deepspeed": "deepspeed",
    "ds": "deepspeed",
    "torchrun": "torchrun",
    "accelerate-launch": "accelerate",
}
_LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate.commands.launch": "accelerate",
}
_PYTHON_OPTIONS_WITH_A_VALUE = ("-W", "-X")
_PYTHON = re.compile(r"python[\d.]*")
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<value>.*)", re.DOTALL)
_JOINED_MODULE_OPTION = re.compile(r"-[a-ln-zB-V]*m(?P<module>.*)")  # as in -um train, or -mtrain


def parse_words(given: object) -> list[str]:
    """Reads a command that is given as a list of words, or as a line for a shell."""
    try:
        words = shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise BadInput(f"{error}. Write it as a list of words.") from None
    if not isinstance(words, list | tuple) or not words or any(isinstance(word, dict | list) for word in words):
        raise BadInput("must be a list of words, like [python, train.py, --deepspeed, ds.json].")
    return [str(word) for word in words]


def read_command(words: list[str]) -> Command:
    """Finds the command's launcher and the variables that it sets, or raises `BadInput`."""
    environment, rest = _split_environment(words)
    if "CUDA_VISIBLE_DEVICES" in environment:
        raise BadInput("command: trials get their GPUs from the tuner. Put CUDA_VISIBLE_DEVICES before `autotune`.")
    launcher, arguments = _split_launcher(rest)
    return Command(launcher=launcher, words=arguments, environment=environment)


def _split_environment(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Takes the NAME=VALUE words off the command's start."""
    rest = words[1:] if words[0] == "env" else words
    environment = {}
    while rest and (assignment := _ASSIGNMENT.fullmatch(rest[0])):
        environment[assignment["name"]] = assignment["value"]
        rest = rest[1:]
    return environment, rest


def _split_launcher(words: list[str]) -> tuple[str, list[str]]:
    """Gives the launcher's name, and the words after it."""
    program = Path(words[0]).name if words else ""
    if program in _LAUNCHER_PROGRAMS:
        return _LAUNCHER_PROGRAMS[program], words[1:]
    if program == "accelerate" and words[1:2] == ["launch"]:
        return "accelerate", words[2:]
    if _PYTHON.fullmatch(program):
        _check_interpreter(words[0])
        return _split_python_target(_without_python_options(words[1:]))
    if program.endswith(".py"):
        return _split_python_target(words)
    raise BadInput(
        f"command: '{program}' is not python, deepspeed, torchrun or accelerate launch. "
        f"Give the line that starts your training, as in: {EXAMPLE}"
    )


def _split_python_target(words: list[str]) -> tuple[str, list[str]]:
    """What Python runs is a script, a module, or a launcher's module."""
    if not words or words[0] == "-c" or words == ["-m"]:
        raise BadInput(f"command: names no script. Write it like: {EXAMPLE}")
    if words[0] != "-m":
        check_script(words[0])
    elif words[1] in _LAUNCHER_MODULES:
        return _LAUNCHER_MODULES[words[1]], words[2:]
    return "python", words


def check_script(path: str) -> None:
    """Raises `BadInput` if the script is not there."""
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
        option, words = words[0], words[1:]
        joined = _JOINED_MODULE_OPTION.fullmatch(option)
        if joined and joined["module"]:
            return ["-m", joined["module"], *words]
        if joined:
            return ["-m", *words]
        if option in _PYTHON_OPTIONS_WITH_A_VALUE:
            words = words[1:]
    return words
