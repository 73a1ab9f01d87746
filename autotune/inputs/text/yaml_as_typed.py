"""Keeps the values that YAML would turn into others, such as the name 007 into 7, as they were typed."""

import re

import yaml

from autotune.knobs.registry import KNOBS
from autotune.spec.errors import plain_word

_TAG = "tag:yaml.org,2002:"
# Keys of jobs and sweeps, by what their values are.
_PATH_KEYS = ("model", "base", "space", "out", "python", "nvme_path", "warm_start", "job", "jobs", "lora_targets")
_COUNT_KEYS = ("seq_len", "generate", "tokens", "global_batch", "trials", "gpus", "lora_rank", "image_size", *KNOBS)
_MAX_LIST_DEPTH = 2  # a matrix has a list of commands, each of which is a list
_THOUSANDS_WITH_A_POINT = re.compile(r"[1-9]\d{0,2}\.000")


def as_typed(key_node: yaml.Node, value: yaml.Node) -> yaml.Node:
    """Gives the node of a key's value, with each scalar in it that must not be converted marked as text."""
    key = plain_word(key_node.value) if isinstance(key_node, yaml.ScalarNode) else ""
    return _typed(key, value, depth=0)


def _typed(key: str, node: yaml.Node, depth: int) -> yaml.Node:
    if isinstance(node, yaml.SequenceNode) and depth < _MAX_LIST_DEPTH:
        items = [_typed(key, item, depth + 1) for item in node.value]
        if items != node.value:
            return yaml.SequenceNode(node.tag, items, node.start_mark, node.end_mark, node.flow_style)
    return _as_text(node) if _is_text(key, node, is_whole_value=depth == 0) else node


def _is_text(key: str, node: yaml.Node, is_whole_value: bool) -> bool:
    kind = node.tag.removeprefix(_TAG)
    if kind not in ("int", "float", "bool", "null") or not isinstance(node, yaml.ScalarNode):
        return False
    if key == "command":
        return not is_whole_value and not _means_the_same(node.value, kind)
    if key == "name":
        return kind != "null"
    if key in _COUNT_KEYS:  # so that 4.000 can be refused, and is not taken for 4
        return bool(_THOUSANDS_WITH_A_POINT.fullmatch(node.value))
    return key in _PATH_KEYS and kind in ("int", "float")


def _means_the_same(word: str, kind: str) -> bool:
    """A command's `true` and `2e-5` have become `True` and `2e-05` since 0.1.0, and stored runs are found by that."""
    is_small_rate = kind == "float" and ("e-" in word.lower() or word.startswith("0.0000"))
    return is_small_rate or word.lower() in ("true", "false")


def _as_text(node: yaml.Node) -> yaml.ScalarNode:
    """Makes a new node, because an alias may use the same one as a number."""
    return yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark, node.end_mark)
