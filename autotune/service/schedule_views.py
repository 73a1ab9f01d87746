"""What the service answers about a schedule: its next start, and each job's speed over its runs."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

from autotune.inputs.sweep import Sweep
from autotune.service.job_summary import differing
from autotune.service.state import StoredSchedule, Task
from autotune.service.windows import window_after
from autotune.spec.data import Data
from autotune.spec.errors import BadInput
from autotune.spec.sweep_summary import JobSummary
from autotune.store.sweep_folder import SweepFolder

MAX_RUNS = 90
_DROP = 0.95  # of the speed before. Two nights are timed apart, so a few percent mean nothing


class ScheduleView(Data):
    """A schedule with its next window."""

    id: str
    name: str
    cron: str
    timezone: str | None
    next_start: float
    next_end: float
    last_missed: float | None


class Night(Data):
    """What one job measured in one run of its schedule."""

    sweep: str  # the id of that run
    started_at: float
    status: str
    tokens_per_s: float | None = None
    # These compare it with the job's last run that had a speed.
    speed_ratio: float | None = None
    is_drop: bool = False
    versions_changed: dict[str, tuple[str | None, str | None]] = {}  # before, and now


class ScheduleDetail(ScheduleView):
    """A schedule with its latest runs."""

    nights: dict[str, list[Night]]  # by the job's name, the oldest first


class _Run(NamedTuple):
    """What is kept in memory of one run's summary."""

    deadline: float
    jobs: dict[str, JobSummary]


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


def schedule_detail(schedule: StoredSchedule, tasks: list[Task], folder: SweepFolder) -> ScheduleDetail:
    """`tasks` are the schedule's runs that have ended, the oldest first."""
    runs = {}
    for run_folder in folder.run_folders()[: 2 * MAX_RUNS]:  # history/ has other folders too
        with contextlib.suppress(BadInput, OSError):  # one damaged run must not hide the others
            run = _read_run(run_folder, (run_folder / "summary.json").stat().st_mtime_ns)
            runs[run.deadline] = run.jobs
    nights = {}
    for name in schedule.content["jobs"]:
        nights[name] = _nights([(task, runs.get(task.deadline or 0, {}).get(name)) for task in tasks])
    return ScheduleDetail(**dict(schedule_view(schedule)), nights=nights)


def _nights(lines: list[tuple[Task, JobSummary | None]]) -> list[Night]:
    nights = []
    before: JobSummary | None = None
    for task, job in lines:
        night = Night(sweep=task.id, started_at=task.started_at or task.created_at, status=task.status)
        if job and job.status != "waiting":
            speed = job.tokens_per_s if job.has_answer else None  # a search that was cut off is no sign of a drop
            night = night.model_copy(update={"status": job.status, "tokens_per_s": speed})
        if job and night.tokens_per_s:
            if before and before.tokens_per_s:
                ratio = night.tokens_per_s / before.tokens_per_s
                changed = differing(before.versions, job.versions)
                comparison = {"speed_ratio": ratio, "is_drop": ratio < _DROP, "versions_changed": changed}
                night = night.model_copy(update=comparison)
            before = job
        nights.append(night)
    return nights


@functools.lru_cache(maxsize=8 * MAX_RUNS)
def _read_run(folder: Path, modified: int) -> _Run:
    """Reads a summary once, and leaves out the jobs' own content, which is most of it."""
    summary = SweepFolder(folder).summary()
    if not summary:
        raise FileNotFoundError(folder)
    return _Run(summary.deadline, {job.name: job.model_copy(update={"job": {}}) for job in summary.jobs})
