"""YAML as people write it."""

import re
from typing import Any

import yaml

from autotune.spec import file_limits
from autotune.spec.document import Document
from autotune.spec.errors import BadInput

_QUICK_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CHARACTERS_PER_VALUE = 32  # so that many aliases of one long text count too


def parse_yaml(text: str, name: str) -> Document:
    """YAML forbids the tabs that editors insert. Among spaces, a tab has whichever width makes the file valid."""
    tab = re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)
    if not tab or not re.search(r"^\t* [ \t]*[^\s#]", text, re.MULTILINE):
        return _parse(text.expandtabs(4), name)
    readings, errors = [], []
    for width in (4, 2, 8):
        try:
            readings.append(_parse(_with_tabs_of(width, text), name))
        except BadInput as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if any(reading.content != readings[0].content for reading in readings[1:]):
        line = text.count("\n", 0, tab.start()) + 1
        raise BadInput(f"{name}, line {line}: its meaning depends on how wide a tab is. Indent with spaces only.")
    return readings[0]


def _with_tabs_of(width: int, text: str) -> str:
    return re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(width), text).replace("\t", " ")


def _parse(text: str, name: str) -> Document:
    try:
        _check_size(text, name)
        loader = _Loader(text)
        root = loader.get_single_node()
        places = _places(root, name)
        content = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # the parser looks ahead, and has a limit of its own
            raise file_limits.too_deep(name + line) from None
        raise BadInput(f"{name}{line}: is not valid YAML: {error.problem}.") from None
    except BadInput:
        raise
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise BadInput(f"{name}: is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(content, dict):
        raise BadInput(f"{name}: {'is empty' if content is None else 'has no keys'}. Write one 'key: value' a line.")
    return Document(name, content, places)


def _check_size(text: str, name: str) -> None:
    """Measures what the aliases would expand to, without expanding them. A merge key takes an alias too."""
    total = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and the height of each
    opened: list[tuple[str | None, int]] = []  # the anchor of each open collection, and the total before it
    heights = [0]
    for event in yaml.parse(text, _QUICK_PARSER):
        place = f"{name}, line {event.start_mark.line + 1}" if event.start_mark else name
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (1, file_limits.MAX_DEPTH)  # an alias inside its own anchor never ends
            opened.append((event.anchor, total))
            heights.append(0)
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), height = opened.pop(), heights.pop() + 1
            anchors[anchor] = (total - before, height)
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (size := 1 + len(event.value) // _CHARACTERS_PER_VALUE, 0)
            total += size
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (1, 0))
            total, heights[-1] = total + size, max(heights[-1], height)
        if len(opened) + heights[-1] > file_limits.MAX_DEPTH:
            raise file_limits.too_deep(place)
        if total > file_limits.MAX_VALUES:
            raise (file_limits.too_many_aliases if isinstance(event, yaml.AliasEvent) else file_limits.too_many)(place)


def _places(node: yaml.Node | None, name: str, prefix: str = "") -> dict[str, str]:
    places: dict[str, str] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        if isinstance(key, yaml.ScalarNode):
            places[prefix + key.value] = f"{name}, line {key.start_mark.line + 1}"
            places |= _places(value, name, f"{prefix}{key.value}.")
    for index, item in enumerate(node.value if isinstance(node, yaml.SequenceNode) else []):
        if isinstance(item, yaml.MappingNode):
            places[f"{prefix}{index}"] = f"{name}, line {item.start_mark.line + 1}"
            places |= _places(item, name, f"{prefix}{index}.")
    return places


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads numbers as YAML 1.2 does: 1e9 is one, 010 is ten, 1:30 is text."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Here, before merge keys add the keys that a mapping may rightly override.
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value}' is given twice. Keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "+-0123456789")
