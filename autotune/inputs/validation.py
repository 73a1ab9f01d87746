"""From a file's keys to checked data, with errors that name the place, the key and the fix."""

from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput, suggest

Kind = TypeVar("Kind", bound=Data)
PlaceOfKey = Callable[[str], str]  # gives where a key stands, such as "job.yaml, line 3"


def validated(kind: type[Kind], content: Config, what: str, place: PlaceOfKey | None = None) -> Kind:
    """Makes a `kind` of the content, or raises `BadInput`. `what` names the kind, as in "a job"."""

    def refusal(key: object, text: str) -> BadInput:
        return BadInput(f"{place(str(key))}: {text}" if place else text)

    for key in content:
        if key not in kind.model_fields:
            raise refusal(key, f"'{key}' is not a key of {what}. {suggest(key, kind.model_fields)}")
    try:
        return kind(**{key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        bad_key = first["loc"][0]
        cause = first.get("ctx", {}).get("error", first["msg"])
        raise refusal(bad_key, f"{bad_key}: {cause}") from None
