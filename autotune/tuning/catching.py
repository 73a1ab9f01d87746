"""Finds the launch in a command that is neither Python nor a launcher, by starting it once."""

import contextlib
import os
import re
import shlex
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

from autotune.inputs.command.words import read_command, split_environment, split_secrets
from autotune.inputs.interpreter import interpreter_of
from autotune.launch.catch.traps import joined_paths
from autotune.launch.workers import Workers
from autotune.spec.catch import Caught
from autotune.spec.errors import BadInput
from autotune.spec.workload import Command
from autotune.worker import calls

WARNING = (
    "Your command is started once, to find the launch that it comes to. Whatever it does before that launch, it does "
    "now, once. It is stopped there, and nothing that follows runs."
)
# The shell keeps the first few, and the tuner sets the others for each rank.
_NOT_THE_COMMANDS = re.compile(r"_|SHLVL|(OLD)?PWD|BASH_FUNC_.*|MASTER_\w+|(LOCAL_)?(RANK|WORLD_SIZE)|TORCHELASTIC_\w+")


def catch_command(words: list[str], python: str | None, log: Path, check: Callable[[], None]) -> Command:
    """Gives the launch that a command comes to. `python` is the environment that the user named, if any."""
    variables, rest = split_environment(words)
    environment = dict(os.environ) | variables
    search_path = _search_path(rest[0], python, environment.get("PATH"))
    if not shutil.which(rest[0], path=search_path) and not Path(rest[0]).is_file():
        raise BadInput(
            f"command: there is no program '{rest[0]}'. Activate its environment, or give that with --python."
        )
    log.unlink(missing_ok=True)
    with contextlib.closing(Workers(os.environ, None)) as workers:
        request = calls.CatchRequest(
            words=rest, environment=environment | {"PATH": search_path}, scratch=str(workers.scratch)
        )
        caught = workers.start(calls.CATCH_LAUNCH, request, log=log).answer(check)
    if not caught:
        raise BadInput(f"command: it ended without starting any training.{_last_words(log)} See {log}")
    if caught.has_failed:
        failed = shlex.join(caught.words[1:])
        raise BadInput(f"command: `{failed}` failed before it trained.{_last_words(log)} See {log}")
    if caught.environment.get("PATH") == search_path:  # then it is ours, and not the command's
        del caught.environment["PATH"]
    return _command_of(caught)


def _search_path(program: str, python: str | None, given: str | None) -> str:
    """Lets the command find its programs as in an activated environment: `llamafactory-cli` looks for torchrun."""
    if not python and "/" in program:
        python = interpreter_of(program)
    first = str(Path(python).parent) if python else None
    return joined_paths(first, given, sysconfig.get_path("scripts"))


def _command_of(caught: Caught) -> Command:
    variables = {
        name: value
        for name, value in caught.environment.items()
        if os.environ.get(name) != value and not _NOT_THE_COMMANDS.fullmatch(name)
    }
    variables, secrets = split_secrets(variables)
    found = {"environment": variables, "secrets": secrets, "gpus": caught.ranks, "line": caught.line}
    return read_command(caught.words, Path(caught.folder)).model_copy(update=found | {"caught_words": caught.words})


def _last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return f" Its last words: {lines[-1].rstrip('.')}." if lines else ""
