"""A run's trials as a client's progress shows them. Each record is read once, however often clients poll."""

import contextlib
import functools
import os
from pathlib import Path

from autotune.knobs.registry import describe, knobs_for_a_line
from autotune.report.summary import describe_record, status_name
from autotune.spec.data import Candidate, Data
from autotune.spec.errors import BadInput
from autotune.spec.record import Record
from autotune.store.stored import read_stored

_MAX_RUNS_KEPT = 512  # more than two sweeps of the largest size


class TrialLine(Data):
    """One trial, as a client's progress shows it."""

    number: int
    purpose: str
    status: str
    launched: bool
    knobs: Candidate
    tokens_per_s: float | None
    text: str  # what it measured, or why it did not train
    config: str  # its main knobs, in words
    outcome: str  # its status, in words


def launched_trials(run_folder: Path) -> list[TrialLine]:
    """Gives the trials that were launched in a run's folder and have ended, in order."""
    try:
        # A schedule's next run has the same path, so the job's file tells one run from another.
        known = _lines_read_so_far(run_folder, _started_at(run_folder))
        names = os.listdir(run_folder / "trials")  # noqa: PTH208 (a Path for each name would cost more than all else)
    except OSError:
        return []
    for name in names:
        if name not in known:
            with contextlib.suppress(BadInput, OSError):  # it is still running, or a schedule's next run is moving it
                known[name] = _line(read_stored(run_folder / "trials" / name / "record.json", Record))
    lines = [known[name] for name in names if name in known and known[name].launched]
    return sorted(lines, key=lambda line: line.number)


def _started_at(run_folder: Path) -> int | None:
    """Gives the time at which job.json was written, which each start of a run does."""
    with contextlib.suppress(FileNotFoundError):
        return (run_folder / "job.json").stat().st_mtime_ns
    return None


@functools.lru_cache(maxsize=_MAX_RUNS_KEPT)
def _lines_read_so_far(run_folder: Path, started_at: int | None) -> dict[str, TrialLine]:
    """Gives the same mapping each time, by the name of a trial's folder. A record never changes."""
    return {}


def _line(record: Record) -> TrialLine:
    fields = record.model_dump(include=set(TrialLine.model_fields))
    config = describe(knobs_for_a_line(record.knobs))
    return TrialLine(**fields, text=describe_record(record), config=config, outcome=status_name(record.status))
