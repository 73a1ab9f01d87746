"""The files that decide how a script trains, so that editing one of them makes another job."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.inputs.command.words import is_wrapper, shell_script_of, split_environment
from autotune.inputs.text.encoding import to_text
from autotune.inputs.text.file_limits import MAX_BYTES
from autotune.spec.workload import Launch

_SETTINGS_FILE = r"(?<![\w./-])[\w./-]{1,255}\.(?:json|ya?ml)\b"
# Data and results are JSON too, and a trial may write those.
_TRAINING_KEYS = re.compile(r"zero_optimization|deepspeed|train_batch_size|train_micro_batch_size", re.IGNORECASE)
_MODULE_OPTION = re.compile(r"-[a-z]?m|--module")  # also as in python -um train


def scripts_digest(words: list[str]) -> str:
    """Gives one digest of the Python files and the training settings that the command names.

    It is part of a job's identity, so the same files must have the same digest in every release.
    """
    named = list(_files_in_command(words))
    digests = list(_wrappers_files(words).values()) if is_wrapper(words) else []
    for name in named:
        if name.endswith(".py") and (content := _content_of(name)):
            digests.append(_digest(content))
    digests += _settings_digests([name for name in named if not name.endswith(".py")]).values()
    return _digest(" ".join(digests).encode())


def settings_in_scripts(words: list[str]) -> dict[str, str]:
    """Gives digests of the training settings that the scripts name. A script may write them, so ask once it has run."""
    named = []
    for name in _files_in_command(words):
        if name.endswith(".py"):
            named += _files_named_in(name, _content_of(name))
    return _settings_digests(named)


def files_of_launch(launch: Launch, has_recipe: bool = False) -> dict[str, str]:
    """Gives digests of the script that a launch runs, and of the settings that it is given."""
    words = [launch.target, *launch.arguments, launch.accelerate_file or ""]
    paths = [Path(launch.folder, name) for name in _files_in_command(words)]
    # Named from the working folder where possible, so that a project can be moved with its runs.
    names = [str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path) for path in paths]
    endings = (".py", ".yaml", ".yml") if has_recipe else (".py",)  # a script of the user's may write a YAML file
    return _digests([name for name in names if name.endswith(endings)]) | _settings_digests(names)


def edited_files(digests: dict[str, str], folder: Path) -> list[str]:
    """Names the files that no longer have these digests."""
    return [name for name, digest in digests.items() if _digest(_content_of(str(folder / name))) != digest]


def _wrappers_files(words: list[str]) -> dict[str, str]:
    """A shell script counts, and so does a framework's YAML file, whichever keys it has."""
    _, rest = split_environment(words)
    recipes = [name for name in _files_in_command(rest) if name.endswith((".yaml", ".yml"))]
    return _digests([shell_script_of(rest) or "", *recipes])


def _digests(names: list[str]) -> dict[str, str]:
    return {name: _digest(content) for name in names if (content := _content_of(name))}


def _settings_digests(names: list[str]) -> dict[str, str]:
    """Follows the files that these name in turn, as an Accelerate config names a DeepSpeed config."""
    digests: dict[str, str] = {}
    waiting = list(names)
    while waiting:
        name = os.path.normpath(waiting.pop(0))
        if name in digests:
            continue
        content = _content_of(name)
        if _TRAINING_KEYS.search(to_text(content)):
            digests[name] = _digest(content)
            waiting += _files_named_in(name, content)
    return digests


def _files_named_in(file: str, content: bytes) -> list[str]:
    """Gives two paths for each name: from the working folder, and from the file's own."""
    text = to_text(content)
    # The first release followed a name with other letters than ASCII's only in UTF-8, and digests must not change.
    is_utf8 = text.encode() in content
    names = re.findall(_SETTINGS_FILE, text, re.UNICODE if is_utf8 else re.ASCII)
    return [str(folder / name) for name in names for folder in (Path(), Path(file).parent)]


def _files_in_command(words: list[str]) -> Iterator[str]:
    for previous, word in itertools.pairwise(["", *words]):
        if _MODULE_OPTION.fullmatch(previous):
            module = word.replace(".", "/")
            yield f"{module}.py"
            yield f"{module}/__main__.py"
        elif word.endswith((".py", ".json", ".yaml", ".yml")):
            yield word.partition("=")[2] if word.startswith("-") else word


def _content_of(name: str) -> bytes:
    """A file that is missing, unreadable or too large counts as empty."""
    path = Path(name)
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            return path.read_bytes()
    return b""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
