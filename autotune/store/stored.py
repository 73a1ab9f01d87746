"""What all folders of ours share: one user at a time, and JSON files that carry a format."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import filelock
from pydantic import BaseModel

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.outcome import FORMAT

Stored = TypeVar("Stored", bound=BaseModel)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None


@contextlib.contextmanager
def locked(folder: Path, user: str, file: str = ".lock") -> Iterator[None]:
    """The lock dies with the process, so a killed one leaves none."""
    lock = filelock.FileLock(folder / file, blocking=False)
    make_folder(folder)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BadInput(f"out: another {user} is using {folder}. Wait for it, or give another --out.") from None
    except OSError as error:
        raise _unwritable(folder, error) from None
    try:
        yield
    finally:
        lock.release()


def read_stored(path: Path, kind: type[Stored]) -> Stored:
    content = read_stored_json(path)
    try:
        return kind.model_validate(content)
    except ValueError:
        raise _damaged(path) from None


def read_stored_json(path: Path) -> Config:
    try:
        content = dict(json.loads(path.read_bytes()))
        is_newer = content.get("format", FORMAT) > FORMAT
    except (OSError, ValueError, TypeError):
        raise _damaged(path) from None
    if is_newer:
        raise BadInput(f"{path}: has format {content['format']}, from a newer release. Upgrade deepspeed-autotune.")
    return content


def _unwritable(folder: Path, error: OSError) -> BadInput:
    return BadInput(f"out: cannot write to {folder} ({error.strerror}). Give another --out.")


def _damaged(path: Path) -> BadInput:
    return BadInput(f"{path}: is damaged. Restore or delete that file, and run the same command again.")
