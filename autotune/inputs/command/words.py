"""The user's training command, as far as it can be read without starting it or loading its launcher."""

import itertools
import re
import shlex
from pathlib import Path

from autotune.inputs.interpreter import PYTHON_NAME
from autotune.spec.errors import BadInput
from autotune.spec.workload import NO_LAUNCHER, WRAPPER, Command

EXAMPLE = "autotune run --gpus 2 -- python train.py --deepspeed ds.json"
SHELLS = ("bash", "sh", "dash", "zsh")
ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<value>.*)", re.DOTALL)
_SECRET = re.compile(r"(^|_)(TOKEN|(API)?KEY|SECRET|PASSW(OR)?D|CREDENTIALS?|AUTH)(_|$)", re.IGNORECASE)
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


def read_command(words: list[str], folder: Path | None = None) -> Command:
    """Finds the command's launcher and the variables that it sets, or raises `BadInput`."""
    folder = folder or Path.cwd()
    environment, rest = split_environment(words)
    if not rest:
        raise _names_no_script()
    launcher, arguments = split_launcher(rest)
    if launcher == NO_LAUNCHER:
        _check_python_target(arguments, folder)
    elif script := shell_script_of(rest):
        check_script(script, folder)
    plain, secrets = split_secrets(environment)
    return Command(
        launcher=launcher, program=rest[0], words=arguments, environment=plain, secrets=secrets, folder=str(folder)
    )


def split_secrets(variables: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Gives the variables that may be stored, and those whose names mark them as tokens or passwords."""
    secrets = {name: value for name, value in variables.items() if _SECRET.search(name)}
    return {name: value for name, value in variables.items() if name not in secrets}, secrets


def words_to_store(words: list[str]) -> list[str]:
    """Leaves out the NAME=VALUE words at a command's start that set a secret."""
    secret = secret_words(words)
    return [word for word in words if word not in secret]


def secret_words(words: list[str]) -> list[str]:
    """Gives the NAME=VALUE words at a command's start that set a secret."""
    if not words:
        return []
    _, rest = split_environment(words)
    return [word for word in words[: len(words) - len(rest)] if _SECRET.search(word.partition("=")[0])]


def split_environment(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Takes the NAME=VALUE words off the command's start."""
    rest = words[1:] if words[0] == "env" else words
    environment = {}
    while rest and (assignment := ASSIGNMENT.fullmatch(rest[0])):
        environment[assignment["name"]] = assignment["value"]
        rest = rest[1:]
    return environment, rest


def split_launcher(words: list[str]) -> tuple[str, list[str]]:
    """Gives the launcher's name, and the words after it."""
    program = Path(words[0]).name
    if PYTHON_NAME.fullmatch(program):
        return _split_python_target(_without_python_options(words[1:]))
    if program.endswith(".py"):
        return NO_LAUNCHER, words
    if program in _LAUNCHER_PROGRAMS:
        return _LAUNCHER_PROGRAMS[program], words[1:]
    if program == "accelerate" and words[1:2] == ["launch"]:
        return "accelerate", words[2:]
    return WRAPPER, words[1:]


def is_wrapper(words: list[str]) -> bool:
    """Tells whether only starting the command shows how it trains."""
    _, rest = split_environment(words)
    return bool(rest) and split_launcher(rest)[0] == WRAPPER


def shell_script_of(words: list[str]) -> str | None:
    """Gives the shell script that a command runs, if it runs one."""
    if words[0].endswith(".sh"):
        return words[0]
    if Path(words[0]).name not in SHELLS or shell_line_of(words):
        return None
    for previous, word in itertools.pairwise(words):
        is_an_option = word.startswith("-") or re.fullmatch(r"-[a-z]*o", previous)  # as in -eo pipefail
        if not is_an_option:
            return word
    return None


def shell_line_of(words: list[str]) -> str | None:
    """Gives the text that a command such as `bash -c TEXT` runs, if it is one."""
    is_shell = Path(words[0]).name in SHELLS
    if is_shell and len(words) > 2 and re.fullmatch(r"-[a-z]*c", words[1]):
        return words[2]
    return None


def check_script(path: str, folder: Path) -> None:
    """Raises `BadInput` if the script is not there."""
    if not (folder / path).is_file():
        raise BadInput(f"command: there is no file '{path}' in {folder}. Run this where you run your training.")


def _split_python_target(words: list[str]) -> tuple[str, list[str]]:
    """What Python runs is a script, a module, or a launcher in either form."""
    if len(words) > 1 and words[0] == "-m" and words[1] in _LAUNCHER_MODULES:
        return _LAUNCHER_MODULES[words[1]], words[2:]
    if words:  # the system runs `torchrun` as `python /path/to/torchrun`
        launcher, arguments = split_launcher(words)
        if launcher not in (WRAPPER, NO_LAUNCHER):
            return launcher, arguments
    return NO_LAUNCHER, words


def _check_python_target(words: list[str], folder: Path) -> None:
    if not words or words[0] in ("-c", "-") or words == ["-m"]:
        raise _names_no_script()
    if words[0] != "-m":
        check_script(words[0], folder)


def _names_no_script() -> BadInput:
    return BadInput(f"command: names no script. Write it like: {EXAMPLE}")


def _without_python_options(words: list[str]) -> list[str]:
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c", "-"):
        option, words = words[0], words[1:]
        joined = _JOINED_MODULE_OPTION.fullmatch(option)
        if joined and joined["module"]:
            return ["-m", joined["module"], *words]
        if joined:
            return ["-m", *words]
        if option in _PYTHON_OPTIONS_WITH_A_VALUE:
            words = words[1:]
    return words
