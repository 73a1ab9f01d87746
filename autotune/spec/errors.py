"""The errors that a user can act on."""

import difflib
import errno
import sqlite3
from collections.abc import Iterable


class BadInput(ValueError):
    """Something the user gave is wrong. The message names it and the fix."""


class RunFailed(RuntimeError):
    """The run could not go on, for a reason other than its input."""


class MachineLost(RunFailed):
    """Ray, or one of its nodes, has gone. The run can go on with a new connection."""


def is_full_disk(error: BaseException) -> bool:
    """Also by its words, as SQLite or another process passes it on."""
    by_words = any(words in str(error) for words in ("disk is full", "No space left on device"))
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or by_words


def explain(error: Exception) -> str:
    if isinstance(error, OSError | sqlite3.Error) and is_full_disk(error):
        where = f" at {name}" if (name := getattr(error, "filename", None)) else ""
        return f"The disk is full{where}. Nothing that was saved is lost: free some space, and start it again."
    return str(error)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest valid word, or else all of them."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(word).lower(), [choice.lower() for choice in choices], n=1)
    if nearest:
        return f"Did you mean '{next(choice for choice in choices if choice.lower() == nearest[0])}'?"
    return f"Choose from: {', '.join(choices)}."
