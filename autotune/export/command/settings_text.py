"""Changes keys in the text of a YAML or JSON file, and leaves every other character as it is.

A library that loads and writes the file would also indent and quote it anew, and so bury the change in its diff.
"""

import copy
import enum
import json
from typing import Any

import yaml

from autotune.spec.data import Config, locate_key, set_key


class Removal(enum.Enum):
    """Stands in the place of a value, for a key that must go."""

    REMOVE = enum.auto()


REMOVE = Removal.REMOVE


def changed_content(content: Config, changes: Config) -> Config:
    """Gives a copy of the content with the changes, which are by dotted key."""
    changed = copy.deepcopy(content)
    for key, value in changes.items():
        if value is REMOVE:
            section, name = locate_key(changed, key)
            section.pop(name, None)
        else:
            set_key(changed, key, value)
    return changed


def load(text: str) -> Any:
    """Reads the text as the frameworks do. For them a repeated key is no error."""
    return yaml.safe_load(_without_tabs(text))


def changed_text(text: str, changes: Config) -> str | None:
    """Gives the text with the changes, or None if it is written in a way that cannot be changed in place."""
    try:
        expected = changed_content(load(text), changes)
        for key, value in changes.items():
            root: Any = yaml.compose(_without_tabs(text))
            text = _changed(text, root, key.split("."), value)
        return text if load(text) == expected else None
    except (yaml.YAMLError, AttributeError, IndexError, TypeError):  # it is not made of mappings as we expect
        return None


def show(value: Any) -> str:
    """Writes a value on one line, as YAML."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=float("inf")).strip()[1:-1]


def _without_tabs(text: str) -> str:
    """JSON may be indented with tabs, and YAML may not. Every character keeps its position."""
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def _changed(text: str, mapping: yaml.MappingNode, path: list[str], value: Any) -> str:
    name, *deeper = path
    positions = [position for position, (key, _) in enumerate(mapping.value) if key.value == name]
    if not positions and value is REMOVE:
        return text
    if positions:
        key, old = mapping.value[positions[-1]]  # of a repeated key, the last counts
        if deeper and isinstance(old, yaml.MappingNode) and old.value:
            return _changed(text, old, deeper, value)
        if value is REMOVE:
            return text if deeper else _without_entry(text, mapping, positions[-1])
    for part in reversed(deeper):
        value = {part: value}
    written = json.dumps(value) if mapping.flow_style else show(value)
    if not positions:
        return _with_entry(text, mapping, name, written)
    return f"{text[: key.end_mark.index]}: {written}{text[_end_of(old) :]}"


def _with_entry(text: str, mapping: yaml.MappingNode, name: str, written: str) -> str:
    last_key, last_value = mapping.value[-1]
    newline = "\r\n" if "\r\n" in text else "\n"
    start = last_key.start_mark.index
    indentation = text[start - last_key.start_mark.column : start]
    end = _end_of(last_value)
    if mapping.flow_style:
        gap = " " if indentation.strip() else newline + indentation
        return f"{text[:end]},{gap}{json.dumps(name)}: {written}{text[end:]}"
    end = _end_of_line(text, end)  # past any comment
    return f"{text[:end]}{newline}{indentation}{name}: {written}{text[end:]}"


def _without_entry(text: str, mapping: yaml.MappingNode, position: int) -> str:
    key, value = mapping.value[position]
    if not mapping.flow_style:
        start = key.start_mark.index - key.start_mark.column
        return text[:start] + text[_end_of(value) :].partition("\n")[2]
    if position:  # with the comma before it
        return text[: _end_of(mapping.value[position - 1][1])] + text[_end_of(value) :]
    return text[: key.start_mark.index] + text[mapping.value[1][0].start_mark.index :]


def _end_of(node: yaml.Node) -> int:
    """A block ends, for the parser, only after the comments that follow it. Those belong to the next key."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end_of(last[1] if isinstance(node, yaml.MappingNode) else last)
    end: int = node.end_mark.index
    ends_with_its_line = getattr(node, "style", None) in ("|", ">") and node.end_mark.column == 0
    return end - 1 if ends_with_its_line else end


def _end_of_line(text: str, position: int) -> int:
    return position + len(text[position:].partition("\n")[0].rstrip("\r"))
