"""Finds all mistakes in a job or a sweep at once, each with its line.

The checks stop at the first mistake. So a job that is known to be good is given the user's keys one at a time, and
each key that spoils it is a mistake.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from autotune.inputs.job import Job
from autotune.inputs.job_values import as_list
from autotune.inputs.sweep import SHARED_KEYS
from autotune.inputs.text.document import Document
from autotune.service.admission import Admission
from autotune.service.request_body import as_bad_input, split_place
from autotune.service.schedule import check_cron
from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput, plain_word

DraftKind = Literal["job", "estimate", "sweep", "schedule"]

_GOOD_JOB = {"model": {"model_type": "llama"}}
_GOOD_JOBS = {"jobs": [{"name": "a"} | _GOOD_JOB]}
_WORKLOADS = ("command", "factory", "model")
_SECTIONS = ("defaults", "matrix", "jobs")
_KNOB_LISTS = ("set", "baseline")  # each of their knobs may have a line of its own
_NAMING = ("name", "job")
_DEADLINES = ("time", "until")
_MAX_CHECKS = 1000  # for one request, which may be a sweep of 200 jobs


class Mistake(Data):
    """One thing that is wrong, with its fix."""

    message: str
    key: str | None = None  # dotted, as in jobs.0.seq_len
    line: int | None = None


class _Piece(NamedTuple):
    """One key with its value, and where it stands."""

    dotted_key: str
    content: Config


class _EnoughChecks(Exception):
    """The request has had its share of the service's time."""


def draft_kind(content: Config) -> DraftKind:
    """Tells from its keys what a text is meant to be."""
    keys = {plain_word(key) for key in content}
    if "cron" in keys:
        return "schedule"
    return "sweep" if keys & {"jobs", "matrix"} else "job"


def as_mistake(error: BadInput) -> Mistake:
    """Gives an error about the request as a whole, with its line if it names one."""
    line, message = split_place(str(error))
    return Mistake(message=_with_keys_for_options(message), line=line)


def find_mistakes(admission: Admission, document: Document, kind: DraftKind) -> list[Mistake]:
    """Gives the mistakes in the order of their lines. If there is none, the service accepts the document."""
    finder = _Finder(admission, document, kind)
    try:
        finder.check_whole()
    except BadInput as error:
        with contextlib.suppress(_EnoughChecks):
            finder.look_at_each_key()
        found, first = finder.found, as_mistake(error)
        if not any(mistake.message in first.message for mistake in found):
            found.append(first)  # it lies between keys, as when one is given in two spellings
        return sorted(found, key=lambda mistake: mistake.line or 0)
    return []


@dataclass
class _Finder:
    """The search for the mistakes of one document."""

    admission: Admission
    document: Document
    kind: DraftKind
    found: list[Mistake] = dataclasses.field(default_factory=list)
    checks: int = 0

    def check_whole(self) -> None:
        with as_bad_input():
            if self.kind in ("job", "estimate"):
                self._check_job(self.document.content)
                return
            sweep = self.admission.sweep(self.document)
            if self.kind == "schedule":
                check_cron(sweep, self.document.name)

    def look_at_each_key(self) -> None:
        content = self.document.content
        if self.kind in ("sweep", "schedule"):
            self._look_at_sweep(content)
            return
        self._add_and_note(_GOOD_JOB, _pieces(content))
        if not _has_any(content, _WORKLOADS):
            self._note("model", self._error_of(self._check_job, {}))

    def _look_at_sweep(self, content: Config) -> None:
        shared = {key: value for key, value in content.items() if plain_word(key) in SHARED_KEYS}
        sections = {plain_word(key): value for key, value in content.items() if plain_word(key) in _SECTIONS}
        for key, value in content.items():
            if key not in shared and plain_word(key) not in _SECTIONS:
                deadline = {} if plain_word(key) == "time" else {"time": "1h"}
                self._note(str(key), self._error_of(self._check_sweep, deadline | _GOOD_JOBS | {key: value}))
        if not _has_any(content, _DEADLINES):
            self._note("until", self._error_of(self._check_sweep, _GOOD_JOBS))

        self._look_at_jobs(_pieces(shared) + _pieces(sections.get("defaults"), "defaults."), sections)

    def _look_at_jobs(self, shared: list[_Piece], sections: Config) -> None:
        matrix, entries = sections.get("matrix"), sections.get("jobs")
        axes = matrix if isinstance(matrix, dict) else {}
        first_point = _pieces({key: next(iter(as_list(values)), None) for key, values in axes.items()}, "matrix.")
        defaults, refused = self._add(_GOOD_JOB, shared)
        # A shared key may need one that each job has for itself, so it is tried again with them.
        for_each = [piece for piece, _ in refused] + first_point
        job = defaults
        for index, entry in enumerate(entries if entries and isinstance(entries, list) else [{}]):
            keys = entry if isinstance(entry, dict) else {}
            own = {key: value for key, value in keys.items() if plain_word(key) not in _NAMING}
            pieces = _pieces(own, f"jobs.{index}.")
            job = self._add_and_note(defaults, for_each + pieces)
            if not any(_has_any(piece.content, _WORKLOADS) for piece in shared + first_point + pieces):
                self._note(f"jobs.{index}.model", self._error_of(self._check_job, {}))
        for key, values in axes.items():
            for value in as_list(values)[1:]:
                self._add_and_note(job, _pieces({key: value}, "matrix."))
        if isinstance(entries, list):
            self._look_at_names(entries)

    def _look_at_names(self, entries: list[Any]) -> None:
        earlier: dict[str, Config] = {}
        for index, entry in enumerate(entries):
            if not isinstance(entry, dict):
                continue
            naming = {key: value for key, value in entry.items() if plain_word(key) in _NAMING}
            name = str(naming).lower()
            jobs = [earlier[name]] if name in earlier else []
            earlier[name] = naming | _GOOD_JOB
            error = self._error_of(self._check_sweep, {"time": "1h", "jobs": [*jobs, earlier[name]]})
            self._note(f"jobs.{index}.name", error and error.replace("job 1: ", f"job {index + 1}: ", 1))

    def _add_and_note(self, job: Config, pieces: list[_Piece]) -> Config:
        job, refused = self._add(job, pieces)
        for piece, error in refused:
            self._note(piece.dotted_key, error)
        return job

    def _add(self, job: Config, pieces: list[_Piece]) -> tuple[Config, list[tuple[_Piece, str]]]:
        """Gives a good job with the pieces that leave it good, and the others with their errors."""
        has_own_workload = False
        while True:
            refused = []
            for piece in pieces:
                is_workload = _has_any(piece.content, _WORKLOADS)
                takes_over = is_workload and not has_own_workload
                below = {key: value for key, value in job.items() if key not in _WORKLOADS} if takes_over else job
                tried = _laid_over(below, piece.content)
                error = self._error_of(self._check_job, tried)
                if error:
                    refused.append((piece, error))
                else:
                    job = tried
                    has_own_workload |= is_workload
            if len(refused) == len(pieces):
                return job, refused
            pieces = [piece for piece, _ in refused]  # one may have needed a later key, as quantize needs lora_rank

    def _check_job(self, content: Config) -> None:
        self.admission.job(content, has_trials=self.kind != "estimate")

    def _check_sweep(self, content: Config) -> None:
        self.admission.sweep(Document(self.document.name, content))

    def _error_of(self, check: Callable[[Config], None], content: Config) -> str | None:
        self.checks += 1
        if self.checks > _MAX_CHECKS:
            raise _EnoughChecks
        try:
            with as_bad_input():
                check(content)
        except BadInput as error:
            return split_place(str(error))[1]
        return None

    def _note(self, dotted_key: str, message: str | None) -> None:
        if not message:
            return
        line, _ = split_place(f"{self.document.place(dotted_key)}: ")
        mistake = Mistake(message=_with_keys_for_options(message), key=dotted_key, line=line)
        if mistake not in self.found:
            self.found.append(mistake)


def _with_keys_for_options(message: str) -> str:
    """Writes --lora-rank as lora_rank, since a job's text has no options."""

    def as_key(option: re.Match[str]) -> str:
        key = plain_word(option[1])
        return key if key in Job.model_fields else option[0]

    return re.sub(r"--([a-z-]+)", as_key, message)


def _pieces(section: Any, prefix: str = "") -> list[_Piece]:
    """Cuts a job's keys apart. Those come first that decide what the others may be."""
    pieces = []
    for typed, value in section.items() if isinstance(section, dict) else ():
        key = plain_word(typed) if plain_word(typed) in Job.model_fields else typed
        if key in _KNOB_LISTS and isinstance(value, dict):
            pieces += [_Piece(f"{prefix}{typed}.{knob}", {key: {knob: item}}) for knob, item in value.items()]
        elif key in _KNOB_LISTS and isinstance(value, list):
            pieces += [_Piece(f"{prefix}{typed}", {key: [word]}) for word in value]
        elif value is not None:
            pieces.append(_Piece(f"{prefix}{typed}", {key: value}))
    return sorted(pieces, key=lambda piece: (not _has_any(piece.content, _WORKLOADS), "gpus" not in piece.content))


def _laid_over(job: Config, piece: Config) -> Config:
    ((key, value),) = piece.items()
    if key in _KNOB_LISTS and isinstance(value, dict) and isinstance(job.get(key), dict):
        return job | {key: job[key] | value}
    return job | piece


def _has_any(content: Config, keys: tuple[str, ...]) -> bool:
    return any(plain_word(key) in keys and value is not None for key, value in content.items())
