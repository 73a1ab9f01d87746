"""The files that decide how a script trains, so that editing one of them makes another job."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.spec.file_limits import MAX_BYTES

_SETTINGS_FILE = re.compile(r"(?<![\w./-])[\w./-]{1,255}\.(?:json|ya?ml)\b")
# Data and results are JSON too, and a trial may write those.
_OF_TRAINING = re.compile(r"zero_optimization|deepspeed|train_batch_size|train_micro_batch_size", re.IGNORECASE)


def scripts_digest(words: list[str]) -> str:
    """Of the Python files that the command names, and the training settings that it or those files name."""
    waiting, contents = list(_named_by(words)), dict[str, bytes]()
    while waiting:
        name = waiting.pop(0)
        if name not in contents and (content := _content_of(name)):
            text = content.replace(b"\0", b"").decode(errors="replace")  # enough for ASCII names in any encoding
            if name.endswith(".py") or _OF_TRAINING.search(text):
                contents[name] = content
                waiting += _SETTINGS_FILE.findall(text)
    return hashlib.sha256(b"".join(contents.values())).hexdigest()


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
