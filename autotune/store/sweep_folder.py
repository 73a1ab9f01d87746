"""A sweep on disk: its summary, a run folder per job, and its earlier runs under history/."""

import contextlib
import datetime as dt
import time
from collections.abc import Iterator
from pathlib import Path

from autotune.spec.atomic import write_json
from autotune.spec.errors import BadInput
from autotune.spec.sweep_summary import SweepSummary
from autotune.store.stored import locked, read_if_stored

_STATE = "summary.json"
_OUTPUTS = ("summary.csv", "report.html", "logs")


class SweepFolder:
    """The files of one sweep, and of its earlier runs."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for one sweep, and refuses it if the user's own files would be lost."""
        with locked(self.path, "sweep"):
            for name in _OUTPUTS:
                if (self.path / name).exists() and not (self.path / _STATE).exists():
                    raise BadInput(f"out: {self.path} is not a sweep's folder, and has a {name}. Give another.")
            yield

    def summary(self, within: str = "") -> SweepSummary | None:
        """Gives the summary of the latest run, or of the earlier one in the folder `within`."""
        return read_if_stored(self.path / within / _STATE, SweepSummary)

    def save(self, summary: SweepSummary) -> None:
        """Stores the summary, which is also what the sweep resumes from."""
        write_json(self.path / _STATE, summary)

    def log(self, job: str) -> Path:
        """Gives the path of a job's log."""
        (self.path / "logs").mkdir(exist_ok=True)
        return self.path / "logs" / f"{job}.log"

    def run_with_deadline(self, deadline: float | None) -> Path | None:
        """Gives the folder of the run with that deadline, which is this one until the next run begins."""
        for folder in (self.path, *sorted(self.path.glob("history/*"), reverse=True)):
            summary = SweepFolder(folder).summary()
            if summary and summary.deadline == deadline:
                return folder
        return None

    def set_aside(self, job: str) -> None:
        """Moves the folder of a job that was edited into history/."""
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
    """Writes a Unix time to the millisecond, in a form that sorts and can name a folder."""
    utc = dt.datetime.fromtimestamp(moment, dt.timezone.utc)
    return f"{utc:%Y-%m-%dT%H%M%S}.{utc.microsecond // 1000:03}Z"
