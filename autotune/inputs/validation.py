"""From a file's keys to checked data, with errors that name the place, the key and the fix."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import ValidationError

from autotune.knobs.registry import KNOBS
from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput, plain_word, suggest

Kind = TypeVar("Kind", bound=Data)
PlaceOfKey = Callable[[str], str]  # gives where a key stands, such as "job.yaml, line 3"

_MAX_MESSAGE_LENGTH = 1000  # a message repeats the value, which may be as long as its file


def validated(kind: type[Kind], content: Config, what: str, place: PlaceOfKey | None = None) -> Kind:
    """Makes a `kind` of the content, or raises `BadInput`. `what` names the kind, as in "a job"."""
    for key in content:
        if key not in kind.model_fields:
            raise _refusal(key, f"'{key}' is not a key of {what}. {_advice(key, kind.model_fields)}", place)
    try:
        return kind(**{key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        bad_key = first["loc"][0]
        cause = first.get("ctx", {}).get("error", first["msg"])
        raise _refusal(bad_key, f"{bad_key}: {cause}", place) from None


def with_plain_keys(content: dict[Any, Any], known: Collection[str], place: PlaceOfKey | None = None) -> Config:
    """Spells the `known` keys as we do, whatever their letter case and hyphens. Any other stays as it was typed.

    `validated` does not do this itself: whoever has looked at the keys before it, as the service's admission has,
    must have seen them as they are then read.
    """
    plain: Config = {}
    for typed, value in content.items():
        key = plain_word(typed) if plain_word(typed) in known else typed
        if key in plain:
            raise _refusal(typed, f"'{key}' is given twice, in two spellings. Keep one.", place)
        plain[key] = value
    return plain


def _advice(key: object, known: Collection[str]) -> str:
    if plain_word(key) in KNOBS:
        return f"It is a knob: pin it with `set: {{{plain_word(key)}: VALUE}}`, or list its values in a space."
    return suggest(key, known)


def _refusal(key: object, text: str, place: PlaceOfKey | None) -> BadInput:
    if len(text) > _MAX_MESSAGE_LENGTH:
        half = _MAX_MESSAGE_LENGTH // 2
        text = f"{text[:half]}...{text[-half:]}"
    return BadInput(f"{place(str(key))}: {text}" if place else text)
