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
from autotune.store.migrations import migrated

Stored = TypeVar("Stored", bound=BaseModel)


class Damaged(BadInput):
    """A stored file is not as any release wrote it."""


def make_folder(folder: Path) -> None:
    """Makes a folder for output, or says why that cannot be done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None


@contextlib.contextmanager
def locked(folder: Path, user: str, file: str = ".lock") -> Iterator[None]:
    """Keeps other processes out of the folder. The lock dies with the process, so a killed one leaves none."""
    lock = filelock.FileLock(folder / file, timeout=0)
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
    """Reads a file that this release or an earlier one wrote."""
    content = read_stored_json(path)
    try:
        return kind.model_validate(migrated(kind, content))
    except (ValueError, TypeError):
        raise _damaged(path) from None


def read_if_stored(path: Path, kind: type[Stored]) -> Stored | None:
    """Reads a file that need not exist yet."""
    return read_stored(path, kind) if path.exists() else None


def read_stored_json(path: Path) -> Config:
    """Reads a stored file as it stands, and refuses one that is damaged or from a newer release."""
    if not path.is_file():  # reading a pipe, for one, would never end
        raise _damaged(path)
    try:
        content = dict(json.loads(path.read_bytes()))
        is_newer = content.get("format", FORMAT) > FORMAT
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}). Make it readable, and try again.") from None
    except (ValueError, TypeError, RecursionError):
        raise _damaged(path) from None
    if is_newer:
        raise BadInput(f"{path}: has format {content['format']}, from a newer release. Upgrade deepspeed-autotune.")
    return content


def _unwritable(folder: Path, error: OSError) -> BadInput:
    return BadInput(f"out: cannot write to {folder} ({error.strerror}). Give another --out.")


def _damaged(path: Path) -> Damaged:
    return Damaged(f"{path}: is damaged. Restore or delete that file, and run the same command again.")
