"""A sweep file: several jobs under one deadline, and when to repeat them."""

import contextlib
import datetime as dt
import itertools
import math
import re
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from autotune.spec import clock
from autotune.spec.data import Config, Data
from autotune.spec.document import Document
from autotune.spec.errors import BadInput
from autotune.spec.files import read_yaml
from autotune.spec.job import Job, Seconds, Text, job_content, laid_over, parse_job, read_job
from autotune.spec.units import parse_duration
from autotune.spec.validation import validated

MOST_JOBS = 200
_LONGEST_LABEL = 48
_NAME = re.compile(r"\w[\w .,+=@-]*")
_LONGEST_NAME = 200  # bytes
_SWEEPS_OWN_FILES = ("history", "logs", "summary.json", "summary.csv", "report.html", "schedule.json")


def _until(value: object) -> dt.time | float:
    with contextlib.suppress(BadInput):
        return parse_duration(value)
    return clock.parse_time_of_day(value)


def _webhook(value: object) -> str:
    with contextlib.suppress(ValueError):
        address = urllib.parse.urlsplit(str(value).strip())
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address.geturl()
    raise BadInput("must be a URL that starts with http:// or https://.")


def _shaped(kind: type, example: str) -> Any:
    def check(value: object) -> object:
        if not isinstance(value, kind):
            raise BadInput(f"must be written like {example}.")
        return value

    return BeforeValidator(check)


class SweepFile(Data):
    name: Text | None = None
    time: Seconds | None = None
    until: Annotated[dt.time | float, BeforeValidator(_until)] | None = None
    timezone: Annotated[str, BeforeValidator(clock.parse_zone)] | None = None
    cron: Annotated[str, BeforeValidator(clock.parse_cron)] | None = None
    webhook: Annotated[str, BeforeValidator(_webhook)] | None = None
    out: Text | None = None
    defaults: Annotated[dict[Any, Any], _shaped(dict, "{global_batch: 64}")] = {}
    matrix: Annotated[dict[Any, Any], _shaped(dict, "{seq_len: [1024, 4096], gpus: [4, 8]}")] = {}
    jobs: Annotated[list[Any], _shaped(list, "[{name: small, model: gpt2}]")] = []


class Sweep(Data):
    """With its jobs spelt out, as plain data that the service can store."""

    name: str
    jobs: dict[str, Config]  # by name
    seconds: float | None = None
    until: dt.time | None = None
    timezone: str | None = None
    cron: str | None = None
    webhook: str | None = None
    out: str | None = None

    @property
    def zone(self) -> dt.tzinfo:
        return clock.zone_of(self.timezone)

    def deadline(self, start: float, asked_at: float | None = None) -> float:
        """In Unix time. `until` is the next on the wall clock when it was asked for. A duration is time that passes."""
        by_clock = math.inf if self.until is None else clock.next_time_of_day(asked_at or start, self.until, self.zone)
        return min(by_clock, start + (self.seconds or math.inf))


def read_sweep(file: str, options: Config) -> Sweep:
    path = Path(file).expanduser()
    document = read_yaml(path)
    content = dict(document.content)
    if options.keys() & {"time", "until"}:
        content |= {"time": None, "until": None}
    return parse_sweep(Document(document.name, content | options, document.places), path.parent, path.stem)


def parse_sweep(document: Document, folder: Path | None, name: str) -> Sweep:
    """Without the `folder` of its file, it may name no job files."""
    # A job's key beside `jobs` is meant for all of them.
    shared = {
        key: value
        for key, value in document.content.items()
        if key in Job.model_fields.keys() - SweepFile.model_fields.keys()
    }
    own = {key: value for key, value in document.content.items() if key not in shared}
    file = validated(SweepFile, own, "a sweep", document.place)
    if file.time is None and file.until is None:
        raise BadInput(f'{document.name}: has no deadline. Add `until: "07:00"` or `time: 8h`.')
    defaults = laid_over(
        parse_job(shared, document.place, folder), parse_job(file.defaults, _under(document, "defaults"), folder)
    )
    jobs: dict[str, Config] = {}
    for (listed, job), (varied, changes) in _combinations(document, file, folder):
        whole = laid_over(laid_over(defaults, job), changes)
        jobs[_checked_name("-".join(filter(None, (listed, varied))), jobs, document)] = job_content(whole)
        if key := "out" if whole.out else "server" if whole.server else None:
            raise BadInput(f"{document.name}: {key}: a sweep's jobs run where it does. Leave it out of them.")
    durations = [seconds for seconds in (file.time, file.until) if isinstance(seconds, float)]
    return Sweep(
        name=file.name or name,
        jobs=jobs,
        seconds=min(durations, default=None),
        until=file.until if isinstance(file.until, dt.time) else None,
        **file.model_dump(include={"timezone", "cron", "webhook", "out"}),
    )


def _under(document: Document, section: str) -> Callable[[str], str]:
    return lambda key: document.place(f"{section}.{key}")


def _combinations(
    document: Document, file: SweepFile, folder: Path | None
) -> Iterator[tuple[tuple[str, Job], tuple[str, Job]]]:
    if not file.jobs and not file.matrix:
        raise BadInput(f"{document.name}: has no jobs. Add `jobs:` with a list of them, or `matrix:`.")
    axes = {key: values if isinstance(values, list) else [values] for key, values in file.matrix.items()}
    if not 0 < (count := max(1, len(file.jobs)) * math.prod(map(len, axes.values()))) <= MOST_JOBS:
        raise BadInput(f"{document.place('matrix')}: this makes {count} jobs, and a sweep has 1 to {MOST_JOBS}.")
    listed = [_listed(document, entry, i, folder) for i, entry in enumerate(file.jobs)]
    points = [
        (
            "-".join(_label(key, value, position) for key, (position, value) in zip(axes, point, strict=True)),
            parse_job(
                {key: value for key, (_, value) in zip(axes, point, strict=True)}, _under(document, "matrix"), folder
            ),
        )
        for point in itertools.product(*(enumerate(values, 1) for values in axes.values()))
    ]
    return itertools.product(listed or [("", Job())], points)


def _listed(document: Document, entry: object, index: int, folder: Path | None) -> tuple[str, Job]:
    def place(key: str) -> str:
        return f"{document.place(f'jobs.{index}.{key}')}: job {index + 1}"

    entry = {"job": entry, "name": Path(entry).stem} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or entry.get("name") is None:
        raise BadInput(f"{place('name')}: has no name. Write it like {{name: small, model: gpt2}}.")
    keys = {key: value for key, value in entry.items() if key not in ("name", "job")}
    stored = Job()
    if "job" in entry:
        if not folder:
            raise BadInput(f"{place('job')}: job: the service reads no job files. Write its keys here.")
        stored = read_job(folder / str(entry["job"]), {}).model_copy(update={"out": None})
    return str(entry["name"]).strip(), laid_over(stored, parse_job(keys, place, folder))


def _label(key: object, value: object, position: int) -> str:
    if isinstance(value, dict | list):
        return f"{key}{position}"
    text = re.sub(r"[^\w.+-]+", "_", str(value)).strip("._-")
    if len(text) > _LONGEST_LABEL:
        text = f"{text[-_LONGEST_LABEL:].lstrip('._-')}{position}"
    return text if key == "model" else f"{key}{text}"


def _checked_name(name: str, earlier: Config, document: Document) -> str:
    where = document.place("jobs")
    if not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME or name.lower() in _SWEEPS_OWN_FILES:
        raise BadInput(
            f"{where}: name: '{name}' cannot name a job's folder. Use up to {_LONGEST_NAME} letters, digits, - and _."
        )
    if name.lower() in map(str.lower, earlier):
        raise BadInput(f"{where}: name: two jobs are called '{name}'. Give each its own.")
    return name
