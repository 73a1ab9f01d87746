"""The errors that a user can act on."""

import difflib
from collections.abc import Iterable


class BadInput(ValueError):
    """Something the user gave is wrong. The message names it and the fix."""


class RunFailed(RuntimeError):
    """The run could not go on, for a reason other than its input."""


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest valid word, or else all of them."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(word).lower(), [choice.lower() for choice in choices], n=1)
    if nearest:
        return f"Did you mean '{next(choice for choice in choices if choice.lower() == nearest[0])}'?"
    return f"Choose from: {', '.join(choices)}."
