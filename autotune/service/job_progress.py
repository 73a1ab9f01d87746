"""How far a running job is. Its process writes that to progress.json, and the service reads it."""

import contextlib
import math
import time
from pathlib import Path
from typing import Literal

from autotune.report.progress import Progress
from autotune.spec.atomic import write_json
from autotune.spec.data import Data
from autotune.spec.errors import BadInput
from autotune.spec.record import Record
from autotune.spec.sweep_summary import UnixTime
from autotune.spec.trial import Trial
from autotune.store.stored import read_if_stored

Phase = Literal["preparing", "searching", "confirming"]

_FILE = "progress.json"


class JobProgress(Data):
    """What a running job is doing."""

    phase: Phase = "preparing"
    activity: str | None = None  # its latest message while it prepares, such as that it builds an op
    expected_end: UnixTime | None = None  # None while nothing bounds its search
    waits_for_an_estimate: bool = False


def read_progress(folder: Path) -> JobProgress:
    """Gives the progress of the job that runs in this folder."""
    with contextlib.suppress(BadInput):  # the job writes it anew with its next step
        return read_if_stored(folder / _FILE, JobProgress) or JobProgress()
    return JobProgress()


class StoredProgress(Progress):
    """Prints a run's progress, and keeps progress.json up to date."""

    def __init__(self, folder: Path, deadline: float) -> None:
        super().__init__()
        self._path = folder / _FILE
        self._now = JobProgress(expected_end=deadline if math.isfinite(deadline) else None)

    def say(self, text: str) -> None:
        super().say(text)
        if self._now.phase == "preparing":
            self._change(activity=text)

    def trial(self, record: Record, may_win: bool, seconds_left: float | None) -> None:
        super().trial(record, may_win, seconds_left)
        if seconds_left is not None:
            self._change(expected_end=time.time() + max(0, seconds_left))

    def trial_is_due(self, trial: Trial, is_held_back: bool) -> None:
        """Notes the phase that the next trial belongs to."""
        phase = "confirming" if trial.confirms else "searching"
        self._change(phase=phase, activity=None, waits_for_an_estimate=is_held_back)

    def _change(self, **changes: object) -> None:
        changed = self._now.model_copy(update=changes)
        if changed == self._now:
            return
        self._now = changed
        with contextlib.suppress(OSError):  # the job itself meets a full disk, and says so
            write_json(self._path, changed)
