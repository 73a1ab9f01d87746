"""The one place that reads users' files, however they were saved."""

import json
import re
from pathlib import Path
from typing import Any

import hjson
import yaml

from autotune.spec.errors import BadInput
from autotune.spec.units import MIB, format_size

MAX_BYTES = 4 * MIB
MAX_DEPTH = 32
MAX_VALUES = 200_000


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(f"{path}: is larger than {format_size(MAX_BYTES)}. Check that it is the right file.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def read_yaml(path: Path) -> dict[str, Any]:
    # YAML forbids the tabs that editors insert.
    text = read_text(path).expandtabs(4)
    try:
        return _checked(yaml.load(text, _Loader), path)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{path}{line}: is not valid YAML: {error.problem}.") from None
    except BadInput:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{path}: is not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise _too_deep(path) from None


def read_json(path: Path) -> dict[str, Any]:
    """JSON, with the comments and trailing commas that DeepSpeed allows (Hjson)."""
    text = read_text(path)
    # Hjson would take a YAML file for an object without braces, and misread it.
    if not re.sub(r"(?s)/\*.*?\*/|(#|//)[^\n]*", "", text).lstrip().startswith("{"):
        raise BadInput(f"{path}: must be a JSON object, starting with '{{'.")
    try:
        try:
            content = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:
            content = hjson.loads(text, object_pairs_hook=_without_repeats)
    except hjson.HjsonDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise _too_deep(path) from None
    except (ValueError, IndexError, OverflowError) as error:
        raise BadInput(f"{path}: is not valid JSON: {error}") from None
    return _checked(content, path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"'{key}' is given twice. Keep one.")
        content[key] = value
    return content


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads numbers as YAML 1.2 does: 1e9 is one, 010 is ten, 1:30 is text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value}' is given twice. Keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "+-0123456789")


def _checked(content: object, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise BadInput(f"{path}: {'is empty' if content is None else 'has no keys'}. Write one 'key: value' a line.")
    pending: list[tuple[object, int]] = [(content, 0)]
    count = 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH:
            raise _too_deep(path)
        if count > MAX_VALUES:
            raise BadInput(f"{path}: expands to more than {MAX_VALUES:,} values. Check its aliases.")
        if isinstance(value, dict | list):
            pending += [(child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)]
    return content


def _too_deep(path: Path) -> BadInput:
    return BadInput(f"{path}: is nested more than {MAX_DEPTH} levels deep. Check that it is the right file.")
