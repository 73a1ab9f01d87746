"""Writes an export's files, and never over a file that the user made or changed."""

import hashlib
import json
from pathlib import Path

from autotune.spec.atomic import write_json, write_text
from autotune.spec.errors import BadInput

_RECEIPT = ".autotune-export.json"  # the digest of each file that the last export wrote


def write_files(folder: Path, files: dict[str, str]) -> None:
    """Writes each text under its name, in place of an earlier export. Raises `BadInput` if anything would be lost."""
    if (folder / "result.json").exists() and (folder / "job.json").exists():
        raise BadInput(f"out: {folder} is a run folder, and its own config would be lost. Give another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _replace_export(folder, files)
    except OSError as error:
        raise BadInput(f"out: cannot write to {folder} ({error.strerror}). Give another --out.") from None


def _replace_export(folder: Path, files: dict[str, str]) -> None:
    receipt = _receipt(folder)
    untouched = [path for path in folder.iterdir() if path.name in receipt and _holds(path, receipt[path.name])]
    digests = {name: _digest(text.encode(errors="replace")) for name, text in files.items()}
    for name, digest in digests.items():
        path = folder / name
        if path.exists() and path not in untouched and not _holds(path, digest):
            cause = "was changed after it was exported" if name in receipt else "is not from an earlier export"
            raise BadInput(f"out: {path} {cause}, and would be lost. Move it, or give another --out.")
    for name, text in files.items():
        write_text(folder / name, text)
    for path in untouched:
        if path.name not in files:  # another framework's, which would not agree with the new config
            path.unlink()
    write_json(folder / _RECEIPT, digests)


def _receipt(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _RECEIPT).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _holds(path: Path, digest: str) -> bool:
    return path.is_file() and _digest(path.read_bytes()) == digest


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
