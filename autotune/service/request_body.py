"""From a request's bytes to keys and values that the service can store and send back."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from autotune.inputs.text.document import Document
from autotune.inputs.text.files import decoded
from autotune.inputs.text.json_text import first_character, parse_json
from autotune.inputs.text.yaml_text import parse_yaml
from autotune.spec.errors import BadInput

_NAME = "the request"
_PLACE = re.compile(rf"{_NAME}(?:, line (\d+))?: ")
_NUL_OR_HALF_A_CHARACTER = re.compile("[\0\ud800-\udfff]")
_MAX_DIGITS = 300  # a float holds no more
_MAX_KEY_SHOWN = 100  # characters
_log = logging.getLogger(__name__)


class Sent(NamedTuple):
    """A request's body, as text and as keys."""

    text: str
    document: Document


def read_body(body: bytes) -> Sent:
    """Reads JSON or YAML, or raises `BadInput`."""
    with as_bad_input():
        text = decoded(body, _NAME)
        parse = parse_json if first_character(text) == "{" else parse_yaml
        document = parse(text, _NAME)
        _check_plain(document, "", document.content)
    return Sent(text, document)


def split_place(message: str) -> tuple[int | None, str]:
    """Gives the line of the request that a message starts with, if there is one, and the rest of the message."""
    place = _PLACE.match(message)
    if not place:
        return None, message
    return int(place[1]) if place[1] else None, message[place.end() :]


@contextlib.contextmanager
def as_bad_input() -> Iterator[None]:
    """Refuses a request on which a parser or a check has failed in a way that nobody foresaw."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        _log.exception("A request was refused by a check that failed")
        raise BadInput(
            f"{_NAME}: holds a value that cannot be read ({type(error).__name__}). "
            "Compare it with the keys and types at /docs."
        ) from None


def _check_plain(document: Document, key: str, value: object) -> None:
    """Refuses what JSON, SQLite or a path cannot hold, in the value at `key` and in all that it holds."""
    if isinstance(value, dict):
        for name, item in value.items():
            _check_plain(document, key, name)
            _check_plain(document, f"{key}.{name}".removeprefix("."), item)
    elif isinstance(value, list):
        for item in value:
            _check_plain(document, key, item)
    elif problem := _problem_of(value):
        raise BadInput(f"{document.place(key)}: {key[:_MAX_KEY_SHOWN] or 'a key'}: {problem}.")


def _problem_of(value: object) -> str | None:
    if isinstance(value, str):
        found = _NUL_OR_HALF_A_CHARACTER.search(value)
        return f"holds {found[0]!a}, which is no character of a text. Remove it" if found else None
    if isinstance(value, int):
        return f"has over {_MAX_DIGITS} digits. Check it for a slip" if abs(value) >= 10**_MAX_DIGITS else None
    if value is None or isinstance(value, float):
        return None
    return "is a kind of value that JSON lacks. Write it without its YAML tag"
