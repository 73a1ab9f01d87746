"""A sweep file: several jobs under one deadline, and when to repeat them."""

import contextlib
import datetime as dt
import math
import re
import urllib.parse
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from autotune.inputs import clock
from autotune.inputs.job import Job, laid_over, parse_job
from autotune.inputs.job_values import Name, Seconds, Text
from autotune.inputs.sweep_jobs import JobExpander
from autotune.inputs.text.document import Document
from autotune.inputs.text.files import read_yaml
from autotune.inputs.validation import validated, with_plain_keys
from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput
from autotune.spec.units import parse_duration


def _parse_until(value: object) -> dt.time | float:
    """Reads a time of day, or a duration in seconds. Here 07:00:00 is a time of day, although Slurm has that form."""
    if re.fullmatch(r"\d\d?-\d\d", str(value)):
        raise BadInput(f"'{value}' could be a time of day, or Slurm's days and hours. Write it like 06:30 or 2d12h.")
    is_like_a_clock = ":" in str(value) and "-" not in str(value)
    if not is_like_a_clock:
        with contextlib.suppress(BadInput):
            return parse_duration(value)
    return clock.parse_time_of_day(value)


def _parse_webhook(value: object) -> str:
    with contextlib.suppress(ValueError):
        address = urllib.parse.urlsplit(str(value).strip())
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address.geturl()
    raise BadInput("must be a URL that starts with http:// or https://.")


def _shaped(kind: type, example: str) -> BeforeValidator:
    """Makes a check that shows an example, where pydantic would only name a type."""

    def check(value: object) -> object:
        if not isinstance(value, kind):
            raise BadInput(f"must be written like {example}.")
        return value

    return BeforeValidator(check)


class SweepFile(Data):
    """The keys of a sweep file, as it is written."""

    name: Name | None = None
    time: Seconds | None = None
    until: Annotated[dt.time | float, BeforeValidator(_parse_until)] | None = None
    timezone: Annotated[str, BeforeValidator(clock.parse_zone)] | None = None
    cron: Annotated[str, BeforeValidator(clock.parse_cron)] | None = None
    webhook: Annotated[str, BeforeValidator(_parse_webhook)] | None = None
    out: Text | None = None
    defaults: Annotated[dict[Any, Any], _shaped(dict, "{global_batch: 64}")] = {}
    matrix: Annotated[dict[Any, Any], _shaped(dict, "{seq_len: [1024, 4096], gpus: [4, 8]}")] = {}
    jobs: Annotated[list[Any], _shaped(list, "[{name: small, model: gpt2}]")] = []


# A job's key beside `jobs` is meant for all of them.
SHARED_KEYS = Job.model_fields.keys() - SweepFile.model_fields.keys()


class Sweep(Data):
    """A sweep with its jobs spelt out, as plain data that the service can store."""

    name: str
    jobs: dict[str, Config]  # by name
    seconds: float | None = None
    until: dt.time | None = None
    timezone: str | None = None
    cron: str | None = None
    webhook: str | None = None
    out: str | None = None

    @property
    def zone(self) -> clock.Zone:
        """The time zone of `until` and `cron`."""
        return clock.zone_of(self.timezone)

    def deadline(self, start: float, asked_at: float | None = None) -> float:
        """Gives the Unix time at which a sweep that begins at `start` must end.

        A duration counts from the start. `until` is the next such time on the wall clock after the sweep was asked for.
        """
        deadline = start + (self.seconds or math.inf)
        if self.until is not None:
            deadline = min(deadline, clock.next_time_of_day(asked_at or start, self.until, self.zone))
        return deadline


def read_sweep(file: str, options: Config) -> Sweep:
    """Reads the sweep in `file`, and lays `options` over it. A deadline among them replaces both of the file's."""
    path = Path(file).expanduser()
    document = read_yaml(path)
    content = with_plain_keys(document.content, {*SweepFile.model_fields, *Job.model_fields}, document.place)
    if "time" in options or "until" in options:
        content |= {"time": None, "until": None}
    return parse_sweep(Document(document.name, content | options, document.places), path.parent, path.stem)


def parse_sweep(document: Document, folder: Path | None, name: str) -> Sweep:
    """Checks a sweep, and spells out its jobs. Without the `folder` of its file, it may name no job files."""
    shared = {key: value for key, value in document.content.items() if key in SHARED_KEYS}
    own = {key: value for key, value in document.content.items() if key not in SHARED_KEYS}
    file = validated(SweepFile, own, "a sweep", document.place)
    if file.time is None and file.until is None:
        raise BadInput(f'{document.name}: has no deadline. Add `until: "07:00"` or `time: 8h`.')

    expander = JobExpander(document, folder)
    defaults = laid_over(parse_job(shared, document.place, folder), expander.parse_section("defaults", file.defaults))
    durations = [seconds for seconds in (file.time, file.until) if isinstance(seconds, float)]
    return Sweep(
        name=file.name or name,
        jobs=expander.expand(defaults, file.jobs, file.matrix),
        seconds=min(durations, default=None),
        until=file.until if isinstance(file.until, dt.time) else None,
        timezone=file.timezone,
        cron=file.cron,
        webhook=file.webhook,
        out=file.out,
    )
