"""JSON, with the comments, trailing commas and bare words that DeepSpeed allows (Hjson)."""

import json

import hjson

from autotune.inputs.text import file_limits
from autotune.inputs.text.document import Document
from autotune.inputs.text.json_outline import Outline, skip_gap
from autotune.spec.errors import BadInput


def first_character(text: str) -> str:
    """Gives the first character after any comments, or "" if there is none."""
    start = skip_gap(text, 0)
    return text[start : start + 1]


def parse_json(text: str, name: str) -> Document:
    """Reads the text of the file `name`. Like DeepSpeed, it also takes keys with no braces around them."""
    places = Outline(text, name).read()
    try:
        content = _load(text)
    except hjson.HjsonDecodeError as error:
        raise BadInput(f"{name}, line {error.lineno}: is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise file_limits.too_deep(name) from None
    except (ValueError, IndexError, OverflowError) as error:
        raise BadInput(f"{name}: is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise BadInput(f"{name}: must be a JSON object, starting with '{{'.")
    return Document(name, content, places)


def _load(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        content = hjson.loads(text, object_pairs_hook=dict, parse_float=_StaysAFloat)
        return json.loads(json.dumps(content))  # which makes them plain floats


class _StaysAFloat(float):
    """Hjson turns a float that equals an integer into one, and transformers refuses 0 where 0.0 should be."""

    def __eq__(self, other: object) -> bool:
        return False
