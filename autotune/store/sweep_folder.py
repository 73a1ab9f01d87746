"""A sweep on disk: its summary, a run folder per job, and its earlier runs under history/.

The sweep's folder may hold the user's files too. So each folder that a sweep makes gets a mark, and no folder without
one is ever moved, or written to unless it is history/.
"""

import contextlib
import datetime as dt
import os
import time
from collections.abc import Iterator
from pathlib import Path

from autotune.spec.atomic import write_json
from autotune.spec.errors import BadInput
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.store.stored import Damaged, locked, read_if_stored

_STATE = "summary.json"
_REPORTS = ("summary.csv", "report.html")
_LOGS = "logs"  # its mark also vouches for the files above
_HISTORY = "history"
_MARK = ".made-by-sweep"
# All that release 0.1.0, which left no marks, wrote into a job's folder.
_IN_AN_UNMARKED_JOB = {
    *(".lock", "job.json", "setup.json", "space.json", "trials", "logs"),
    *("result.json", "ds_config.json", "trials.csv", "report.html"),
}


class SweepFolder:
    """The files of one sweep, and of its earlier runs."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for one sweep, and refuses it if the user's own files would be lost."""
        with locked(self.path, "sweep"):
            self.check()
            if not self.owns(_LOGS):
                self._mark_earlier_release()
                self._make(_LOGS)
            yield

    def check(self) -> None:
        """Raises `BadInput` if no sweep can use this folder."""
        if self.summary() or self.owns(_LOGS):
            return
        for name in (*_REPORTS, _LOGS):
            if os.path.lexists(self.path / name):
                raise BadInput(
                    f"out: {self.path} is not a sweep's folder: it has a {name} and no {_STATE}. "
                    f"Give another --out, or restore {_STATE} if it was lost."
                )

    def take_over(self) -> None:
        """Makes the folder fit for a sweep, whatever its state. This is only for a folder that is all ours."""
        try:
            if self.summary():
                return
        except Damaged:
            (self.path / _STATE).replace(self.path / f"{_STATE}.damaged")
        for folder in self.path.glob("[!.]*"):
            if folder.is_dir() and folder.name != _HISTORY:
                (folder / _MARK).touch()
        self._make(_LOGS)

    def owns(self, name: str) -> bool:
        """Tells whether a sweep made the folder of this name."""
        return os.path.exists(self.path / name / _MARK)  # noqa: PTH110 (Path's raises for a folder closed to us)

    def check_job(self, job: str) -> None:
        """Raises `BadInput` if something of the user's stands where a job's folder would."""
        if os.path.lexists(self.path / job) and not self.owns(job):
            raise BadInput(
                f"name: {self.path / job} was not made by this sweep, and is left as it is. "
                "Give the job another name, or the sweep another --out."
            )

    def job_folder(self, job: str) -> Path:
        """Gives a job's run folder, which is made if it is missing."""
        self.check_job(job)
        self._make(job)
        return self.path / job

    def summary(self, within: str = "") -> SweepSummary | None:
        """Gives the summary of the latest run, or of the earlier one in the folder `within`."""
        path = self.path / within / _STATE
        try:
            return read_if_stored(path, SweepSummary)
        except Damaged:
            problem = "is damaged, or is not a sweep's. Restore it, or give the sweep another --out."
            if self.owns(_LOGS):
                problem = (
                    "is damaged. Restore it, or delete it and start the sweep again: "
                    "its jobs then go on from their own records."
                )
            raise Damaged(f"{path}: {problem}") from None

    def save(self, summary: SweepSummary) -> None:
        """Stores the summary, which is also what the sweep resumes from."""
        write_json(self.path / _STATE, summary)

    def log(self, job: str) -> Path:
        """Gives the path of a job's log."""
        self._make(_LOGS)
        return self.path / _LOGS / f"{job}.log"

    def run_folders(self) -> list[Path]:
        """Gives the folders that may hold a run of this sweep, the latest first."""
        return [self.path, *sorted(self.path.glob(f"{_HISTORY}/*"), reverse=True)]

    def run_with_deadline(self, deadline: float | None) -> Path | None:
        """Gives the folder of the run with that deadline, which is this one until the next run begins."""
        latest, *earlier = self.run_folders()
        # As a rule it is the last run that began before the deadline, so few summaries are read.
        deadline_stamp = _stamp(deadline or 0)
        for folder in (latest, *sorted(earlier, key=lambda folder: folder.name > deadline_stamp)):
            with contextlib.suppress(Damaged):  # one damaged run must not hide the others
                summary = SweepFolder(folder).summary()
                if summary and summary.deadline == deadline:
                    return folder
        return None

    def set_aside(self, job: str) -> None:
        """Moves the folder of a job that was edited into history/."""
        self.check_job(job)
        place = self.path / _HISTORY / f"edited-{_stamp(time.time())}"
        place.mkdir(parents=True, exist_ok=True)
        (self.path / job).rename(place / job)

    def archive(self, summary: SweepSummary) -> str:
        """Moves a finished run into history/. Its summary also stays, so a move that is cut off is made again."""
        name = f"{_HISTORY}/{_stamp(summary.started_at)}"
        (self.path / name / _LOGS).mkdir(parents=True, exist_ok=True)
        write_json(self.path / name / _STATE, summary)
        jobs = [folder.name for folder in self.path.glob("[!.]*") if folder.name != _LOGS and self.owns(folder.name)]
        logs = [f"{_LOGS}/{job}.log" for job in jobs]
        for entry in (*_REPORTS, *logs, *jobs):
            if (self.path / entry).exists() and not (self.path / name / entry).exists():
                (self.path / entry).rename(self.path / name / entry)
        return name

    def _make(self, name: str) -> None:
        """Makes a folder that has its mark from the moment that it has its name."""
        if (self.path / name).exists():
            return
        partial = self.path / f".{name}.partial"
        partial.mkdir(parents=True, exist_ok=True)
        (partial / _MARK).touch()
        partial.rename(self.path / name)

    def _mark_earlier_release(self) -> None:
        """Marks the folders of a sweep that was run by a release without marks."""
        summary = self.summary()
        if not summary:
            return
        for job in summary.jobs:
            if _was_made_for(job, self.path / job.name, summary.started_at):
                (self.path / job.name / _MARK).touch()
        if (self.path / _LOGS).is_dir():
            (self.path / _LOGS / _MARK).touch()


def _was_made_for(job: JobSummary, folder: Path, started_at: float) -> bool:
    """Tells whether an unmarked folder is a job's. One with files from before the sweep began is the user's."""
    if not folder.is_dir():
        return False
    names = {path.name for path in folder.iterdir()}
    if "job.json" not in names:
        return names == {".lock"}  # the job was killed as it began
    older = {name for name in names if (folder / name).lstat().st_mtime < started_at}
    if job.status == "failed" and "job.json" in older:  # the job was turned away from a run of the user's
        return False
    return older <= _IN_AN_UNMARKED_JOB


def _stamp(moment: float) -> str:
    """Writes a Unix time to the millisecond, in a form that sorts and can name a folder."""
    utc = dt.datetime.fromtimestamp(moment, dt.timezone.utc)
    return f"{utc:%Y-%m-%dT%H%M%S}.{utc.microsecond // 1000:03}Z"
