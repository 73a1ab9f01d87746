"""The errors that a user can act on."""

import difflib
import errno
import re
import sqlite3
from collections.abc import Iterable

# Ends a refusal of something that only the user's own script can do.
SCRIPT_ROUTE = "dry-run your own training script: autotune estimate --gpu NAME -- COMMAND"

_MIN_LIKENESS = 0.75  # one wrong letter in four; one in three makes another word, as gpu does of cpu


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
    """Gives a sentence that names the valid word which was probably meant, or None if there is none."""
    meant = nearest_word(word, known)
    return f"Did you mean '{meant}'?" if meant else None


def nearest_word(word: object, known: Iterable[str]) -> str | None:
    """Gives the valid word of which `word` is a misspelling or a part, or None if there is none."""
    typed = str(word).lower()
    by_lower_case = {choice.lower(): choice for choice in known if not _differ_in_numbers(typed, choice)}
    nearest = difflib.get_close_matches(typed, by_lower_case, n=1, cutoff=_MIN_LIKENESS)
    if not nearest:
        nearest = [choice for choice in by_lower_case if f"_{typed}_" in f"_{choice}_"]  # as stage is in zero_stage
    return by_lower_case[nearest[0]] if len(nearest) == 1 else None


def _differ_in_numbers(typed: str, choice: str) -> bool:
    """Another number makes another thing, however alike the words are: fp8 is no misspelling of fp16."""
    typed_digits = sorted(re.findall(r"\d", typed))  # in any order, because bf61 is one of bf16
    choice_digits = sorted(re.findall(r"\d", choice))
    return bool(typed_digits and choice_digits) and typed_digits != choice_digits


def plain_word(word: object) -> str:
    """Spells a key or a name as we do: in lower case, and with underscores."""
    return re.sub(r"[-\s]+", "_", str(word).strip().lower())


def suggest(word: object, known: Iterable[str]) -> str:
    """Gives a sentence that names the nearest valid word, or else all of them."""
    choices = list(known)
    return did_you_mean(word, choices) or f"Choose from: {', '.join(choices)}."
