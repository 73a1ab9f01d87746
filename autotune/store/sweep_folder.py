"""A sweep on disk: its summary, a run folder per job, and its earlier runs under history/."""

import contextlib
import datetime as dt
import time
from collections.abc import Iterator
from pathlib import Path

from autotune.spec.errors import BadInput
from autotune.spec.sweep_summary import SweepSummary
from autotune.store.atomic import write_json
from autotune.store.stored import locked, read_stored

_STATE = "summary.json"
_OUTPUTS = ("summary.csv", "report.html", "logs")


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.path, "sweep"):
            for name in _OUTPUTS:
                if (self.path / name).exists() and not (self.path / _STATE).exists():
                    raise BadInput(f"out: {self.path} is not a sweep's folder, and has a {name}. Give another.")
            yield

    def summary(self, within: str = "") -> SweepSummary | None:
        path = self.path / within / _STATE
        return read_stored(path, SweepSummary) if path.exists() else None

    def save(self, summary: SweepSummary) -> None:
        write_json(self.path / _STATE, summary)

    def log(self, job: str) -> Path:
        (self.path / "logs").mkdir(exist_ok=True)
        return self.path / "logs" / f"{job}.log"

    def run_with_deadline(self, deadline: float | None) -> Path | None:
        """The folder of that run, which is this one until the next run begins."""
        for folder in (self.path, *sorted(self.path.glob("history/*"), reverse=True)):
            if (summary := SweepFolder(folder).summary()) and summary.deadline == deadline:
                return folder
        return None

    def set_aside(self, job: str) -> None:
        place = self.path / "history" / f"edited-{_stamp(time.time())}"
        place.mkdir(parents=True, exist_ok=True)
        (self.path / job).rename(place / job)

    def archive(self, summary: SweepSummary) -> str:
        """Moves a finished run into history/. Its summary also stays, so a move that is cut off is made again."""
        name = f"history/{_stamp(summary.started_at)}"
        (self.path / name).mkdir(parents=True, exist_ok=True)
        write_json(self.path / name / _STATE, summary)
        for entry in (*_OUTPUTS, *(job.name for job in summary.jobs)):
            if (self.path / entry).exists() and not (self.path / name / entry).exists():
                (self.path / entry).rename(self.path / name / entry)
        return name


def _stamp(moment: float) -> str:
    return f"{dt.datetime.fromtimestamp(moment, dt.UTC):%Y-%m-%dT%H%M%S.%f}"[:-3] + "Z"
