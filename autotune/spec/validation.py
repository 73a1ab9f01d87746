"""From a file's keys to checked data, with errors that name the place, the key and the fix."""

from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput, suggest

Kind = TypeVar("Kind", bound=Data)


def validated(kind: type[Kind], content: Config, what: str, place: Callable[[str], str] | None = None) -> Kind:
    def where(key: object) -> str:
        return f"{place(str(key))}: " if place else ""

    for key in content:
        if key not in kind.model_fields:
            raise BadInput(f"{where(key)}'{key}' is not a key of {what}. {suggest(key, kind.model_fields)}")
    try:
        return kind(**{key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error", first["msg"])
        raise BadInput(f"{where(first['loc'][0])}{first['loc'][0]}: {cause}") from None
