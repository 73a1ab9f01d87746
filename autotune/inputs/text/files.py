"""The one place that reads users' files, however they were saved."""

import re
from pathlib import Path

from autotune.inputs.text import file_limits
from autotune.inputs.text.document import Document
from autotune.inputs.text.encoding import to_text
from autotune.inputs.text.json_text import first_character, parse_json
from autotune.inputs.text.yaml_text import parse_yaml
from autotune.spec.data import Config
from autotune.spec.errors import BadInput

# What YAML has and Hjson has not: a document's start, or a section made by indentation alone.
_ONLY_YAML = re.compile(r"^---|:[ \t]*(?:#.*)?\n\s*(?:#.*\n\s*)*[^\s{\[#]", re.MULTILINE)


def read_text(path: Path) -> str:
    """Reads a file that is within the size limit, or raises `BadInput`."""
    try:
        with path.open("rb") as file:
            raw = file.read(file_limits.MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > file_limits.MAX_BYTES:
        raise file_limits.too_large(path)
    return decoded(raw, str(path))


def decoded(raw: bytes, name: str) -> str:
    """Gives the text with plain line ends and spaces, as it may have been pasted from a web page."""
    text = re.sub(r"\r\n?", "\n", to_text(raw)).replace("\N{NO-BREAK SPACE}", " ")
    if text.lstrip().startswith("```"):
        raise BadInput(f"{name}: starts with a Markdown fence. Remove the ``` lines at its start and its end.")
    return text


def read_yaml(path: Path) -> Document:
    """Reads a YAML file of keys and values."""
    return parse_yaml(read_text(path), str(path))


def read_json(path: Path) -> Config:
    """Reads a JSON or Hjson object in braces."""
    text = read_text(path)
    # Hjson would take a YAML file for an object without braces, and misread it.
    if first_character(text) != "{":
        raise BadInput(f"{path}: must be a JSON object, starting with '{{'.")
    return parse_json(text, str(path)).content


def read_json_or_yaml(path: Path) -> Document:
    """Tells the two apart by their content too, because DeepSpeed and Accelerate take a file of any name."""
    text = read_text(path)
    first = first_character(text)
    if not first:
        raise BadInput(f"{path}: is empty. Check that it is the right file.")
    is_named_yaml = path.suffix.lower() in (".yaml", ".yml")
    if is_named_yaml or (first != "{" and _ONLY_YAML.search(text)):
        return parse_yaml(text, str(path))
    return parse_json(text, str(path))
