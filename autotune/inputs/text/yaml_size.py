"""Measures what a YAML file's aliases would expand to, without expanding them. A merge key takes an alias too."""

from dataclasses import dataclass
from typing import NamedTuple

import yaml

from autotune.inputs.text import file_limits

_QUICK_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CHARACTERS_PER_VALUE = 32  # so that many aliases of one long text count too


class _Extent(NamedTuple):
    """How large a node is with its aliases expanded."""

    values: int
    depth: int  # 0 for a scalar


_UNKNOWN_ANCHOR = _Extent(values=1, depth=0)  # the loader refuses it later
_ENDLESS = _Extent(values=1, depth=file_limits.MAX_DEPTH)  # an alias inside its own anchor


@dataclass
class _Collection:
    """A mapping or a list whose end has not been read yet."""

    anchor: str | None = None
    values_before: int = 0
    deepest_child: int = 0


class _Meter:
    """Adds up a file's values and follows its depth, as the parser's events arrive."""

    def __init__(self) -> None:
        self.values = 0
        self._anchors: dict[str | None, _Extent] = {}
        self._open = [_Collection()]  # the first stands for the file itself

    @property
    def depth(self) -> int:
        """The depth of the deepest node so far in the innermost open collection."""
        return len(self._open) - 1 + self._open[-1].deepest_child

    def add(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.CollectionStartEvent):
            self._anchors[event.anchor] = _ENDLESS
            self._open.append(_Collection(event.anchor, self.values))
            self.values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = self._open.pop()
            extent = _Extent(self.values - closed.values_before, closed.deepest_child + 1)
            self._anchors[closed.anchor] = extent
            self._note_child(extent)
        elif isinstance(event, yaml.ScalarEvent):
            extent = _Extent(1 + len(event.value) // _CHARACTERS_PER_VALUE, depth=0)
            self._anchors[event.anchor] = extent
            self.values += extent.values
        elif isinstance(event, yaml.AliasEvent):
            extent = self._anchors.get(event.anchor, _UNKNOWN_ANCHOR)
            self.values += extent.values
            self._note_child(extent)

    def _note_child(self, extent: _Extent) -> None:
        parent = self._open[-1]
        parent.deepest_child = max(parent.deepest_child, extent.depth)


def check_size(text: str, name: str) -> None:
    """Raises `BadInput` at the first line where the file passes a limit."""
    meter = _Meter()
    for event in yaml.parse(text, _QUICK_PARSER):
        meter.add(event)
        place = f"{name}, line {event.start_mark.line + 1}" if event.start_mark else name
        if meter.depth > file_limits.MAX_DEPTH:
            raise file_limits.too_deep(place)
        if meter.values > file_limits.MAX_VALUES:
            if isinstance(event, yaml.AliasEvent):
                raise file_limits.too_many_aliases(place)
            raise file_limits.too_many(place)
