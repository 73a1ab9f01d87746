"""Spells out a sweep's jobs: each listed job at each point of the matrix, under a name of its own."""

import itertools
import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from autotune.inputs.job import Job, job_content, laid_over, parse_typed_job, read_job
from autotune.inputs.text.document import Document
from autotune.inputs.validation import with_plain_keys
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.limits import MAX_NAME_BYTES

MAX_JOBS = 200  # a matrix grows fast, and every job is read and checked before the first one starts
_MAX_LABEL_LENGTH = 48  # so that the labels of several axes fit in one name
_NAME = re.compile(r"\w[\w .,+=@-]*")
_SWEEPS_OWN_FILES = ("history", "logs", "summary.json", "summary.csv", "report.html", "schedule.json")


class _Part(NamedTuple):
    """Some of a job's keys, and what they add to its name."""

    name: str
    job: Job


class _AxisValue(NamedTuple):
    """One of the values that a key of the matrix takes."""

    key: Any
    value: Any
    number: int  # among that key's values, from 1


@dataclass(frozen=True)
class JobExpander:
    """Makes the jobs of one sweep file."""

    document: Document
    folder: Path | None  # of the file; without one, it may name no job files

    def parse_section(self, section: str, content: Config) -> Job:
        """Reads the keys of a job that stand in a section of the file."""
        return parse_typed_job(content, lambda key: self.document.place(f"{section}.{key}"), self.folder)

    def expand(self, defaults: Job, entries: list[Any], matrix: dict[Any, Any]) -> dict[str, Config]:
        """Gives each job's content by its name. The matrix wins over an entry, and an entry over the defaults."""
        matrix = with_plain_keys(matrix, Job.model_fields, lambda key: self.document.place(f"matrix.{key}"))
        if "gpu" in matrix:
            cause = "a sweep measures the GPUs that are present, so its jobs would not differ"
            raise BadInput(
                self.document.about("matrix.gpu", f"{cause}. Use `plan` for other kinds of GPU, or gpus for a count.")
            )
        axes = [_axis(key, values) for key, values in matrix.items()]
        self._check_count(entries, axes)
        listed = [self._listed_job(entry, index) for index, entry in enumerate(entries)]
        if not listed:
            listed = [_Part("", Job())]
        points = [self._point(values) for values in itertools.product(*axes)]
        jobs: dict[str, Config] = {}
        for entry, point in itertools.product(listed, points):
            job = laid_over(laid_over(defaults, entry.job), point.job)
            name = "-".join(part.name for part in (entry, point) if part.name)
            self._check_name(name, list(jobs))
            self._check_runs_here(job)
            jobs[name] = job_content(job)
        return jobs

    def _check_count(self, entries: list[Any], axes: list[list[_AxisValue]]) -> None:
        if not entries and not axes:
            raise BadInput(f"{self.document.name}: has no jobs. Add `jobs:` with a list of them, or `matrix:`.")
        count = max(1, len(entries)) * math.prod(len(axis) for axis in axes)
        if not 1 <= count <= MAX_JOBS:
            place = self.document.place("matrix")
            raise BadInput(f"{place}: this makes {count} jobs, and a sweep has 1 to {MAX_JOBS}.")

    def _listed_job(self, entry: object, index: int) -> _Part:
        def place(key: str) -> str:
            in_file = self.document.place(f"jobs.{index}.{key}")
            return f"{in_file}: job {index + 1}"

        if isinstance(entry, str):
            entry = {"job": entry, "name": Path(entry).stem}
        if isinstance(entry, dict):
            entry = with_plain_keys(entry, ("name", "job"), place)
        if not isinstance(entry, dict) or entry.get("name") is None:
            raise BadInput(f"{place('name')}: has no name. Write it like {{name: small, model: gpt2}}.")
        from_file = Job()
        if "job" in entry:
            if not self.folder:
                raise BadInput(f"{place('job')}: job: the service reads no job files. Write its keys here.")
            from_file = read_job(self.folder / str(entry["job"]), {}).model_copy(update={"out": None})
        keys = {key: value for key, value in entry.items() if key not in ("name", "job")}
        name = unicodedata.normalize("NFC", str(entry["name"]).strip())  # a Mac writes an accent apart from its letter
        return _Part(name, laid_over(from_file, parse_typed_job(keys, place, self.folder)))

    def _point(self, values: tuple[_AxisValue, ...]) -> _Part:
        name = "-".join(_label(value) for value in values)
        return _Part(name, self.parse_section("matrix", {value.key: value.value for value in values}))

    def _check_name(self, name: str, earlier: list[str]) -> None:
        place = self.document.place("jobs")
        if not _NAME.fullmatch(name) or len(name.encode()) > MAX_NAME_BYTES or name.lower() in _SWEEPS_OWN_FILES:
            fix = f"Use up to {MAX_NAME_BYTES} letters, digits, - and _"
            raise BadInput(f"{place}: name: '{name[:MAX_NAME_BYTES]}' cannot name a job's folder. {fix}.")
        if any(name.lower() == other.lower() for other in earlier):
            raise BadInput(f"{place}: name: two jobs are called '{name}'. Give each its own.")

    def _check_runs_here(self, job: Job) -> None:
        for key in ("out", "server"):
            if getattr(job, key):
                raise BadInput(f"{self.document.name}: {key}: a sweep's jobs run where it does. Leave it out of them.")


def _axis(key: object, given: object) -> list[_AxisValue]:
    values = given if isinstance(given, list) else [given]
    return [_AxisValue(key, value, number) for number, value in enumerate(values, 1)]


def _label(axis_value: _AxisValue) -> str:
    """Gives what a value adds to a job's name, such as gpus4."""
    key, value, number = axis_value
    if isinstance(value, dict | list):
        return f"{key}{number}"
    text = re.sub(r"[^\w.+-]+", "_", str(value)).strip("._-")
    if len(text) > _MAX_LABEL_LENGTH:
        ending = text[-_MAX_LABEL_LENGTH:].lstrip("._-")
        text = f"{ending}{number}"
    return text if key == "model" else f"{key}{text}"
