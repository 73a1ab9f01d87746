"""The errors that a user can act on."""

import difflib
import errno
import sqlite3
from collections.abc import Iterable


class BadInput(ValueError):
    """Something the user gave is wrong. The message names it and the fix."""


class BadKey(BadInput):
    """One key of a config is wrong. Whoever knows the config's file can add the line that it stands in."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key  # dotted
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class RunFailed(RuntimeError):
    """The run could not go on, for a reason other than its input."""


class WorkerKilled(RunFailed):
    """A worker was killed from outside, so its work may well succeed another time."""


class MachineLost(RunFailed):
    """Ray, or one of its nodes, has gone. The run can go on with a new connection."""


def is_full_disk(error: BaseException) -> bool:
    """Tells whether a disk is full, also by the system's words, as SQLite or another process passes them on."""
    by_words = any(words in str(error) for words in ("disk is full", "No space left on device"))
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or by_words


def explain(error: Exception) -> str:
    """Gives the message that the user sees for an error."""
    if isinstance(error, OSError | sqlite3.Error) and is_full_disk(error):
        where = f" at {name}" if (name := getattr(error, "filename", None)) else ""
        return f"The disk is full{where}. Nothing that was saved is lost: free some space, and start it again."
    return str(error)


def did_you_mean(word: object, known: Iterable[str]) -> str | None:
    """Gives a sentence that names the nearest valid word, or None if none is near."""
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f"Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else None


def suggest(word: object, known: Iterable[str]) -> str:
    """Gives a sentence that names the nearest valid word, or else all of them."""
    choices = list(known)
    return did_you_mean(word, choices) or f"Choose from: {', '.join(choices)}."
