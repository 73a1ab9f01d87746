"""The files that decide how a script trains, so that editing one of them makes another job."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.spec.file_limits import MAX_BYTES

_SETTINGS_FILE = re.compile(r"(?<![\w./-])[\w./-]{1,255}\.(?:json|ya?ml)\b")
# Data and results are JSON too, and a trial may write those.
_OF_TRAINING = re.compile(r"zero_optimization|deepspeed|train_batch_size|train_micro_batch_size", re.IGNORECASE)


def scripts_digest(words: list[str]) -> str:
    """Of the Python files that the command names, and of the training settings that it names."""
    named = list(_named_by(words))
    code = [_digest(content) for name in named if name.endswith(".py") and (content := _content_of(name))]
    settings = _settings([name for name in named if not name.endswith(".py")])
    return _digest(" ".join([*code, *settings.values()]).encode())


def settings_in_scripts(words: list[str]) -> dict[str, str]:
    """Digests of the training settings that the scripts name. A script may write them, so ask once it has run."""
    scripts = [name for name in _named_by(words) if name.endswith(".py")]
    return _settings([found for name in scripts for found in _named_in(name, _content_of(name) or b"")])


def _settings(names: list[str]) -> dict[str, str]:
    """With those that they name in turn, as an Accelerate config names a DeepSpeed config."""
    digests: dict[str, str] = {}
    while names:
        name = os.path.normpath(names.pop(0))
        if name not in digests and (content := _content_of(name)) and _OF_TRAINING.search(_text(content)):
            digests[name] = _digest(content)
            names += _named_in(name, content)
    return digests


def _named_in(file: str, content: bytes) -> list[str]:
    return [
        str(folder / name) for name in _SETTINGS_FILE.findall(_text(content)) for folder in (Path(), Path(file).parent)
    ]


def _text(content: bytes) -> str:
    return content.replace(b"\0", b"").decode(errors="replace")  # enough for ASCII names in any encoding


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _named_by(words: list[str]) -> Iterator[str]:
    for before, word in zip(["", *words], words, strict=False):
        if before in ("-m", "--module") or re.fullmatch(r"-[a-z]m", before):
            yield from (f"{word.replace('.', '/')}{ending}" for ending in (".py", "/__main__.py"))
        elif word.endswith((".py", ".json", ".yaml", ".yml")):
            yield word.partition("=")[2] if word.startswith("-") else word


def _content_of(name: str) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        if (path := Path(name)).is_file() and path.stat().st_size <= MAX_BYTES:
            return path.read_bytes()
    return None
