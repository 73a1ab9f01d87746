"""What the service answers about a job, a sweep or a schedule."""

import contextlib
import functools
from pathlib import Path

from autotune.inputs.sweep import Sweep
from autotune.report.summary import describe_record
from autotune.service.state import StoredSchedule, Task
from autotune.service.windows import window_after
from autotune.spec.data import Candidate, Data
from autotune.spec.errors import BadInput
from autotune.spec.record import Record
from autotune.spec.sweep_summary import JobSummary
from autotune.store.stored import Damaged, read_stored
from autotune.store.sweep_folder import SweepFolder

_MAX_LINES = 200  # a client polls often, so it misses none


class TrialLine(Data):
    """One trial, as a client's progress shows it."""

    number: int
    purpose: str
    status: str
    launched: bool
    knobs: Candidate
    tokens_per_s: float | None
    text: str


class TaskView(Task):
    """A task with its progress so far."""

    trials: int = 0  # launched so far
    best_tokens_per_s: float | None = None
    latest: list[TrialLine] = []
    jobs: list[JobSummary] = []  # of a sweep
    notes: list[str] = []  # of a sweep, such as a warning that it has too little time
    has_ds_config: bool = False
    has_report: bool = False


class ScheduleView(Data):
    """A schedule with its next window."""

    id: str
    name: str
    cron: str
    timezone: str | None
    next_start: float
    next_end: float
    last_missed: float | None


def task_view(task: Task, folder: Path) -> TaskView:
    """Reads a task's progress from its folder."""
    lines = []
    pattern = "trials/*/record.json" if task.kind == "job" else "*/trials/*/record.json"
    for path in sorted(folder.glob(pattern)):
        with contextlib.suppress(BadInput, OSError):  # a schedule's next run may be moving it
            lines.append(_line(path, path.stat().st_mtime_ns))
    launched = [line for line in lines if line.launched]
    speeds = [line.tokens_per_s for line in launched if line.tokens_per_s and line.purpose == "search"]
    try:
        summary = SweepFolder(folder).summary() if task.kind == "sweep" else None
        notes = summary.notes if summary else []
    except Damaged:
        summary, notes = None, [f"Its summary.json in {folder} is damaged. Restore it, or submit the sweep again."]
    return TaskView(
        **dict(task),
        trials=len(launched),
        best_tokens_per_s=None if summary else max(speeds, default=None),
        latest=[] if summary else launched[-_MAX_LINES:],
        jobs=summary.jobs if summary else [],
        notes=notes,
        has_ds_config=(folder / "ds_config.json").exists(),
        has_report=(folder / "report.html").exists(),
    )


def schedule_view(schedule: StoredSchedule) -> ScheduleView:
    """Works out a schedule's next window."""
    sweep = Sweep(**schedule.content)
    window = window_after(sweep, schedule.handled)
    return ScheduleView(
        id=schedule.id,
        name=sweep.name,
        cron=str(sweep.cron),
        timezone=sweep.timezone,
        next_start=window.start,
        next_end=window.end,
        last_missed=schedule.missed,
    )


@functools.lru_cache(maxsize=4096)
def _line(path: Path, modified: int) -> TrialLine:
    """Reads a record once, because many clients poll and a record never changes."""
    record = read_stored(path, Record)
    return TrialLine(**record.model_dump(include=set(TrialLine.model_fields)), text=describe_record(record))
