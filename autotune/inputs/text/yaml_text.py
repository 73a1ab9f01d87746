"""YAML as people write it."""

import re
from typing import Any

import yaml

from autotune.inputs.text import file_limits
from autotune.inputs.text.document import Document
from autotune.inputs.text.thousands import check_no_grouped_number
from autotune.inputs.text.yaml_as_typed import as_typed
from autotune.inputs.text.yaml_size import check_size
from autotune.spec.errors import BadInput

_USUAL_TAB_WIDTH = 4
_TAB_WIDTHS = (_USUAL_TAB_WIDTH, 2, 8)  # those that editors offer
_LINE_INDENTED_WITH_A_TAB = re.compile(r"^ *\t[ \t]*[^\s#]", re.MULTILINE)
_LINE_INDENTED_WITH_A_SPACE = re.compile(r"^\t* [ \t]*[^\s#]", re.MULTILINE)
_INDENTATION = re.compile(r"^[ \t]+", re.MULTILINE)
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(_\d+)*")
_NUMBER_WITH_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$")


def parse_yaml(text: str, name: str) -> Document:
    """Reads the text of the file `name`, also with the tabs that editors insert and YAML forbids."""
    tab = _LINE_INDENTED_WITH_A_TAB.search(text)
    if tab and _LINE_INDENTED_WITH_A_SPACE.search(text):
        return _parse_tabs_among_spaces(text, name, first_tab=tab.start())
    return _parse(text.expandtabs(_USUAL_TAB_WIDTH), name)


def _parse_tabs_among_spaces(text: str, name: str, first_tab: int) -> Document:
    """A tab has whichever width makes the file valid, as long as all such widths give the same content."""
    readings = []
    errors = []
    for width in _TAB_WIDTHS:
        try:
            readings.append(_parse(_with_tabs_of(width, text), name))
        except BadInput as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if any(reading.content != readings[0].content for reading in readings[1:]):
        line = text.count("\n", 0, first_tab) + 1
        raise BadInput(f"{name}, line {line}: its meaning depends on how wide a tab is. Indent with spaces only.")
    return readings[0]


def _with_tabs_of(width: int, text: str) -> str:
    indented = _INDENTATION.sub(lambda indentation: indentation[0].expandtabs(width), text)
    return indented.replace("\t", " ")


def _parse(text: str, name: str) -> Document:
    try:
        check_size(text, name)
        loader = _Loader(text)
        root = loader.get_single_node()
        places = _places(root, name)
        _check_commas(root, text, name)
        content = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # the parser looks ahead, and has a limit of its own
            raise file_limits.too_deep(name + line) from None
        raise BadInput(f"{name}{line}: is not valid YAML: {error.problem}.") from None
    except BadInput:
        raise
    except (yaml.YAMLError, ValueError, TypeError, LookupError, OverflowError) as error:
        raise BadInput(f"{name}: is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(content, dict):
        problem = "is empty" if content is None else "has no keys"
        raise BadInput(f"{name}: {problem}. Write one 'key: value' a line.")
    return Document(name, content, places)


def _places(node: yaml.Node | None, name: str, prefix: str = "") -> dict[str, str]:
    """Gives the place of each dotted key within the node. A mapping in a list has its index for a key."""
    places: dict[str, str] = {}
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                places[f"{prefix}{key.value}"] = f"{name}, line {key.start_mark.line + 1}"
                places |= _places(value, name, f"{prefix}{key.value}.")
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            if isinstance(item, yaml.MappingNode):
                places[f"{prefix}{index}"] = f"{name}, line {item.start_mark.line + 1}"
                places |= _places(item, name, f"{prefix}{index}.")
    return places


def _check_commas(node: yaml.Node | None, text: str, name: str, key: str = "") -> None:
    """Refuses numbers such as 4,096 between brackets or braces, in the node that `key` has and all within it."""
    if not isinstance(node, yaml.CollectionNode):
        return
    is_list = isinstance(node, yaml.SequenceNode)
    children = [(key, item) for item in node.value] if is_list else [(own.value, item) for own, item in node.value]
    for child_key, child in children:
        if node.flow_style and child.tag.endswith(":int"):
            mark = child.start_mark
            check_no_grouped_number(text, mark.index, is_list, f"{name}, line {mark.line + 1}: {child_key}")
        _check_commas(child, text, name, child_key)


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads numbers as YAML 1.2 does: 1e9 is one, 010 is ten, 1:30 is text."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Repeats are looked for here, before merge keys add the keys that a mapping may rightly override.
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value}' is given twice. Keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        node.value = [(key, as_typed(key, value)) for key, value in node.value]
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if _WHOLE_NUMBER.fullmatch(node.value) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER_WITH_EXPONENT, "+-0123456789")
