"""What a client sent, kept so that the page can show it and can tell one job from another."""

import json

import yaml

from autotune.spec.data import Config, Data
from autotune.spec.errors import plain_word
from autotune.spec.units import counted

# These have a place of their own on the page, or are too long for a line.
_NOT_IN_A_DESCRIPTION = ("model", "name", "jobs", "command", "scripts", "webhook", "cron", "timezone")
_IN_FULL = ("set", "baseline", "defaults", "matrix")
_MAX_DESCRIPTION_LENGTH = 240


class Submission(Data):
    """A job, a sweep or a schedule as it was submitted."""

    text: str
    description: str  # its main keys, in one line
    note: str | None = None  # what the service had to say about it

    @classmethod
    def of(cls, content: Config, typed: str | None = None, note: str | None = None) -> "Submission":
        """`typed` is the request's own text. A program's JSON on one long line is laid out for people."""
        if typed is None or (typed.lstrip().startswith("{") and "\n" not in typed.strip()):
            typed = yaml.safe_dump(_without_pickle(content), sort_keys=False, allow_unicode=True)
        return cls(text=typed, description=describe_keys(content), note=note)


def _without_pickle(content: Config) -> Config:
    factory = content.get("factory")
    return content | {"factory": factory.get("name")} if isinstance(factory, dict) else content


def describe_keys(content: Config) -> str:
    """Gives the keys that tell a job or a sweep from others of its name, in one line."""
    content = {plain_word(key): value for key, value in content.items()}
    jobs = content.get("jobs")
    parts = [counted(len(jobs), "job")] if jobs and not content.get("matrix") else []
    for key, value in content.items():
        if key in _NOT_IN_A_DESCRIPTION or value is None:
            continue
        if not isinstance(value, dict):
            parts.append(f"{key} {value_as_text(value)}")
        elif key in _IN_FULL:
            parts += [f"{name}={value_as_text(item)}" for name, item in value.items() if not isinstance(item, dict)]
    text = ", ".join(parts)
    return text if len(text) <= _MAX_DESCRIPTION_LENGTH else f"{text[:_MAX_DESCRIPTION_LENGTH]}…"


def value_as_text(value: object) -> str:
    """Writes a key's value on one line, in a form that YAML reads back."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
