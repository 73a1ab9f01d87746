"""Finds the Python interpreter that the user means, without starting it."""

import os
import re
import shutil
from pathlib import Path

from autotune.spec.errors import BadInput

PYTHON_NAME = re.compile(r"python[\d.]*")
_MAX_FIRST_LINE_BYTES = 4096


def interpreter_at(given: str) -> str:
    """Gives the interpreter that `--python` names: itself, its environment's folder, or its name on the PATH."""
    if Path(given).is_dir():
        places = [f"{given}/{name}" for name in ("bin/python", "bin/python3", "python")]
    else:
        places = [given]
    for place in places:
        program = shutil.which(place)
        if program:
            return _absolute(program)
    raise BadInput(
        f"python: there is no interpreter at '{given}'. Give the folder of the environment that you train in, "
        "or what `which python` prints there."
    )


def interpreter_of(program: str, search_path: str | None = None) -> str | None:
    """Gives the interpreter that runs a program such as torchrun, or None if it is not to be found."""
    found = shutil.which(program, path=search_path)
    if not found:
        return None
    if PYTHON_NAME.fullmatch(Path(found).name):
        return _absolute(found)
    named = _named_in_first_line(found)
    if named:
        return interpreter_of(named, search_path)
    # Where the path is long or has a space, pip starts Python through the shell. So does pyenv, always.
    return shutil.which(str(Path(found).resolve().with_name("python")))


def _named_in_first_line(program: str) -> str | None:
    with Path(program).open("rb") as file:
        line = os.fsdecode(file.readline(_MAX_FIRST_LINE_BYTES))
    if not line.startswith("#!"):
        return None
    return next((word for word in line[2:].split() if PYTHON_NAME.fullmatch(Path(word).name)), None)


def _absolute(program: str) -> str:
    """Links stay as they are, because a virtual environment's interpreter is a link to one outside it."""
    return os.path.abspath(program)  # noqa: PTH100
