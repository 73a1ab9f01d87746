"""What the service answers about a job or a sweep."""

import time
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

from autotune.service.answers import Answer, answer_in
from autotune.service.job_progress import Phase, read_progress
from autotune.service.queue_runner import QueueRunner
from autotune.service.report_links import ReportLinks
from autotune.service.state import State, Task, TaskStatus
from autotune.service.trial_lines import TrialLine, launched_trials
from autotune.spec.data import Config, Data
from autotune.spec.sweep_summary import JobSummary
from autotune.store.stored import Damaged
from autotune.store.sweep_folder import SweepFolder

_MAX_LINES = 200  # a client polls often, so it misses none
_IS_OPEN = ("queued", "running")


class TaskRow(Task):
    """A task as a list shows it."""

    description: str = ""  # its main keys
    place: int | None = None  # in the queue, where 1 is next
    best_tokens_per_s: float | None = None  # its answer's, once it has one


class TaskPage(Data):
    """Some of the jobs and sweeps, the newest first."""

    tasks: list[TaskRow]
    total: int


class TaskView(TaskRow):
    """A task with its progress so far."""

    trials: int = 0  # launched so far
    latest: list[TrialLine] = []
    jobs: list[JobSummary] = []  # of a sweep
    notes: list[str] = []  # of a sweep, such as a warning that it has too little time
    has_ds_config: bool = False
    has_report: bool = False
    report_link: str | None = None  # it needs no token
    answer: Answer | None = None  # of a job that has ended
    # While it runs:
    running_job: str | None = None  # of a sweep, whose line in `jobs` changes only when the job ends
    phase: Phase | None = None
    activity: str | None = None
    waits_for_an_estimate: bool = False
    seconds_left: float | None = None  # a job's by its own forecast, and a sweep's at most


@dataclass(frozen=True)
class Views:
    """Makes the views from the queue and from the tasks' folders."""

    state: State
    runner: QueueRunner
    links: ReportLinks

    def page(self, limit: int, offset: int) -> TaskPage:
        """Gives a page of the list of all tasks."""
        places = self.state.places()
        rows = []
        for task in self.state.tasks(None, limit, offset):
            answer = answer_in(self.runner.folder_of(task)) if task.kind == "job" and task.ended_at else None
            speed = answer.tokens_per_s if answer else None
            rows.append(TaskRow(**self._listed(task, places), best_tokens_per_s=speed))
        return TaskPage(tasks=rows, total=self.state.count())

    def of_task(self, task: Task) -> TaskView:
        """Reads a job's or a sweep's progress from its folder."""
        folder = self.runner.folder_of(task)
        progress = _about_job(task.status, folder) if task.kind == "job" else self._about_sweep(task, folder)
        files = _about_files(folder, self.links.to_folder(task.id))
        return TaskView(**self._listed(task, self.state.places()), **progress, **files)

    def of_a_sweeps_job(self, sweep: Task, name: str) -> TaskView | None:
        """Shows one job of a sweep as if it were a task, or gives None if the sweep has begun no such job."""
        folder = self.runner.folder_of(sweep)
        try:
            summary = SweepFolder(folder).summary()
        except Damaged:  # which the sweep's own view explains
            return None
        job = next((job for job in summary.jobs if job.name == name), None) if summary else None
        if not job:
            return None
        status = self._status_of(job, sweep)
        reason = None if status in _IS_OPEN else job.reason  # that of a first turn no longer holds in a second
        task = sweep.model_copy(update={"kind": "job", "name": name, "status": status, "reason": reason})
        link = f"{self.links.to_folder(sweep.id)}{urllib.parse.quote(name)}/"
        return TaskView(**dict(task), **_about_job(status, folder / name), **_about_files(folder / name, link))

    def _listed(self, task: Task, places: dict[str, int]) -> Config:
        return dict(task) | {"description": self.state.description(task), "place": places.get(task.id)}

    def _status_of(self, job: JobSummary, sweep: Task) -> TaskStatus:
        if job.name == self.runner.running_job(sweep):
            return "running"
        if job.status == "waiting" or job.status == "interrupted":
            return "queued" if sweep.status in _IS_OPEN else "cancelled"
        return job.status

    def _about_sweep(self, task: Task, folder: Path) -> Config:
        try:
            summary = SweepFolder(folder).summary()
        except Damaged:
            return {"notes": [f"Its summary.json in {folder} is damaged. Restore it, or submit the sweep again."]}
        note = self.state.note(task)
        notes = [note] if note else []
        if not summary:
            return {"notes": notes}
        running_job = self.runner.running_job(task)
        jobs = [_with_launches(job, folder, job.name == running_job) for job in summary.jobs]
        found = {"jobs": jobs, "notes": notes + summary.notes, "trials": sum(job.launches or 0 for job in jobs)}
        if running_job:
            found |= _about_progress(folder / running_job) | {"running_job": running_job}
        if task.status == "running":
            found["seconds_left"] = _seconds_until(summary.deadline)
        return found


def _with_launches(job: JobSummary, sweep_folder: Path, is_running: bool) -> JobSummary:
    """A job that has ended has its count in the summary, so its records need not be read."""
    if job.launches is not None and not is_running:
        return job
    return job.model_copy(update={"launches": len(launched_trials(sweep_folder / job.name))})


def _about_job(status: TaskStatus, folder: Path) -> Config:
    lines = launched_trials(folder)
    answer = None if status in _IS_OPEN else answer_in(folder)
    speeds = [line.tokens_per_s for line in lines if line.tokens_per_s and line.purpose == "search"]
    # The fastest trial of a search was lucky, as a rule, so the answer's own speed takes its place.
    best = answer.tokens_per_s if answer else max(speeds, default=None)
    found = {"trials": len(lines), "latest": lines[-_MAX_LINES:], "best_tokens_per_s": best, "answer": answer}
    return found | _about_progress(folder) if status == "running" else found


def _about_progress(folder: Path) -> Config:
    progress = read_progress(folder)
    seconds_left = _seconds_until(progress.expected_end) if progress.expected_end else None
    return progress.model_dump(exclude={"expected_end"}) | {"seconds_left": seconds_left}


def _about_files(folder: Path, link_to_folder: str) -> Config:
    has_report = (folder / "report.html").exists()
    return {
        "has_ds_config": (folder / "ds_config.json").exists(),
        "has_report": has_report,
        "report_link": f"{link_to_folder}report.html" if has_report else None,
    }


def _seconds_until(moment: float) -> float:
    return max(0, round(moment - time.time()))
