"""Files that are whole or absent, whenever the process dies."""

import json
import os
from pathlib import Path

from pydantic import BaseModel


def write_text(path: Path, text: str) -> None:
    """Writes a file under another name, and renames it once it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    """Writes plain data or a model as JSON, whole or not at all."""
    text = content.model_dump_json(indent=2) if isinstance(content, BaseModel) else json.dumps(content, indent=2)
    write_text(path, text + "\n")
