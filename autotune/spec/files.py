"""The one place that reads users' files, however they were saved."""

import json
import re
from pathlib import Path

from autotune.spec import file_limits
from autotune.spec.data import Config
from autotune.spec.document import Document
from autotune.spec.errors import BadInput
from autotune.spec.json_text import first_character, parse_json
from autotune.spec.yaml_text import parse_yaml

# What YAML has and Hjson has not: a document's start, or a section made by indentation alone.
_ONLY_YAML = re.compile(r"^---|:[ \t]*+(?:#.*+)?\n(?:\s++|#.*+)*+[^\s{\[]", re.MULTILINE)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(file_limits.MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > file_limits.MAX_BYTES:
        raise file_limits.too_large(path)
    return decoded(raw, str(path))


def decoded(raw: bytes, name: str) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
    if text.lstrip().startswith("```"):
        raise BadInput(f"{name}: starts with a Markdown fence. Remove the ``` lines at its start and its end.")
    return text


def read_yaml(path: Path) -> Document:
    return parse_yaml(read_text(path), str(path))


def read_json(path: Path) -> Config:
    text = read_text(path)
    # Hjson would take a YAML file for an object without braces, and misread it.
    if first_character(text) != "{":
        raise BadInput(f"{path}: must be a JSON object, starting with '{{'.")
    return parse_json(text, str(path)).content


def read_json_or_yaml(path: Path) -> Document:
    """By its content, because DeepSpeed and Accelerate take a file of any name."""
    text = read_text(path)
    if not (first := first_character(text)):
        raise BadInput(f"{path}: is empty. Check that it is the right file.")
    is_yaml = path.suffix.lower() in (".yaml", ".yml") or (first != "{" and _ONLY_YAML.search(text))
    return (parse_yaml if is_yaml else parse_json)(text, str(path))
