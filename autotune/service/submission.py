"""What a client sent, kept so that the page can show it and can tell one job from another."""

import json
import shlex

import yaml

from autotune.inputs.command.words import parse_words, words_to_store
from autotune.inputs.sweep import Sweep
from autotune.spec.data import Config, Data, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import plain_word
from autotune.spec.units import counted, format_duration, format_size, parse_duration, parse_size

# These have a place of their own on the page, or are too long for a line.
_NOT_IN_A_DESCRIPTION = ("model", "name", "jobs", "scripts", "webhook", "cron", "timezone")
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
        parts += _in_words(key, value)
    text = ", ".join(parts)
    return text if len(text) <= _MAX_DESCRIPTION_LENGTH else f"{text[:_MAX_DESCRIPTION_LENGTH]}…"


def _in_words(key: str, value: object) -> list[str]:
    if key == "command":
        return [shlex.join(words_to_store(parse_words(value)))]
    if key in ("memory", "host_memory"):  # a client sends bytes and seconds
        return [f"{key} {format_size(parse_size(value))}"]
    if key in ("time", "trial_timeout"):
        return [f"{key} {format_duration(parse_duration(value))}"]
    if not isinstance(value, dict):
        return [f"{key} {value_as_text(value)}"]
    if key == "base":
        return [f"base of ZeRO stage {get_key(value, f'{ZERO}.stage', 0)}"] if ZERO in value else []
    shown = value.items() if key in _IN_FULL else ()
    return [f"{name}={value_as_text(item)}" for name, item in shown if not isinstance(item, dict)]


def as_a_file(stored: Config) -> Config:
    """Gives a stored job or sweep with the keys of its file, so that it can be submitted again."""
    if "jobs" not in stored:
        return stored
    sweep = Sweep(**stored)
    keys = sweep.model_dump(mode="json", exclude={"jobs", "seconds"}, exclude_none=True)
    if sweep.seconds:
        keys["time"] = f"{sweep.seconds:f}s"
    return keys | {"jobs": [{"name": name} | job for name, job in sweep.jobs.items()]}


def value_as_text(value: object) -> str:
    """Writes a key's value on one line, in a form that YAML reads back."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
