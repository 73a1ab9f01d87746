"""Works through the queue, one job or sweep at a time, and queues the schedules' sweeps when they are due."""

import contextlib
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from autotune.inputs.sweep import Sweep
from autotune.inputs.transport import unpack_job
from autotune.service.job_process import run_job
from autotune.service.max_time import allowed_seconds, blaming_max_time
from autotune.service.state import State, Task, TaskStatus
from autotune.service.sweep import SweepRun
from autotune.service.time_limit import TimeLimit
from autotune.service.time_spent import counting_time
from autotune.service.windows import due
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, explain, is_full_disk
from autotune.store.sweep_folder import SweepFolder

_LOOK_SECONDS = 0.5
_SECONDS_AFTER_AN_ERROR = 10  # so that a full disk does not fill the log too
_log = logging.getLogger(__name__)


class Running(NamedTuple):
    """The task that has the devices, and the event that stops it."""

    id: str
    stop: threading.Event
    sweep: SweepRun | None = None


class QueueRunner:
    """The service's two threads: one runs the queue, and one watches the schedules."""

    def __init__(self, state: State, folder: Path, own_keys: Config, max_job_seconds: float | None = None) -> None:
        self.folder = folder
        self._state, self._own_keys = state, own_keys
        self._max_job_seconds = max_job_seconds
        self._closing = threading.Event()
        self._current = Running("", threading.Event())

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Keeps the threads going. What is running at the end stays so in the queue, and resumes at the next start."""
        self._state.end_cancelled()
        threads = [threading.Thread(target=self._repeat, args=(step,)) for step in (self._work, self._keep_schedules)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.close()
            for thread in threads:
                thread.join()

    @property
    def is_closing(self) -> bool:
        """Whether the service is being stopped."""
        return self._closing.is_set()

    def close(self) -> None:
        """Stops what is running, and starts nothing more."""
        self._closing.set()
        self._current.stop.set()

    def cancel(self, id: str) -> None:
        """Cancels a task, and stops it if it is running."""
        self._state.cancel(id)
        current = self._current
        if current.id == id:
            current.stop.set()

    def folder_of(self, task: Task) -> Path:
        """Gives the folder that has a task's results, or will have them."""
        if not task.schedule or not task.started_at:
            return self.folder / f"{task.kind}s" / task.id
        # A schedule's runs share a folder, so that each is compared with the one before.
        folder = self.folder_of_schedule(task.schedule)
        return folder.run_with_deadline(task.deadline) or self.folder / "sweeps" / task.id

    def folder_of_schedule(self, id: str) -> SweepFolder:
        """Gives the folder that has all runs of a schedule."""
        return SweepFolder(self.folder / "schedules" / id)

    def running_job(self, sweep: Task) -> str | None:
        """Names the job of this sweep that has the devices now, if one has."""
        current = self._current
        if current.id != sweep.id or not current.sweep or sweep.ended_at:
            return None
        return current.sweep.running_job

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._closing.wait(_LOOK_SECONDS):
            try:
                step()
            except (OSError, sqlite3.Error) as error:  # such as a full disk: the task stays queued
                _log.error("%s", explain(error))
                self._closing.wait(_SECONDS_AFTER_AN_ERROR)
            except Exception:  # a service whose thread has died would accept jobs and never run them
                _log.exception("The queue or a schedule could not go on, and is tried again")
                self._closing.wait(_SECONDS_AFTER_AN_ERROR)

    def _work(self) -> None:
        task = self._state.take()
        if not task:
            return
        stop = threading.Event()
        self._current = Running(task.id, stop)
        latest = self._state.task(task.id) or task  # it may have been cancelled since it was taken
        if self._closing.is_set() or latest.status == "cancelled":
            stop.set()
        is_bad_input = False
        try:
            status, reason = self._job(task, stop) if task.kind == "job" else self._sweep(task, stop)
        except Exception as error:  # one task's trouble must not end the queue
            if is_full_disk(error):
                raise
            is_bad_input = isinstance(error, BadInput)
            if not is_bad_input:
                _log.exception("Task %s failed", task.id)
            status, reason = "failed", str(error)
        resumes_at_restart = status == "cancelled" and self._closing.is_set()
        if not resumes_at_restart:
            self._state.end(task.id, status, reason, is_bad_input)

    def _job(self, task: Task, stop: threading.Event) -> tuple[TaskStatus, str | None]:
        folder, content = self.folder_of(task), self._state.content(task.id) | self._own_keys
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        job = unpack_job(content)
        seconds = allowed_seconds(job.time, self._max_job_seconds)
        with counting_time(folder) as seconds_spent:
            ends_at = time.time() + (seconds or math.inf) - seconds_spent
            limit = TimeLimit(ends_at, is_told=bool(job.time or job.trials))
            ended = run_job(content, folder, folder / "logs" / "tuner.log", stop, limit, service_folder=self.folder)
        ended = blaming_max_time(ended, folder, job.time, self._max_job_seconds)
        if ended.is_bad_input:
            raise BadInput(ended.error)
        if not ended.outcome:
            return ("cancelled" if stop.is_set() else "failed"), ended.error
        if ended.outcome.status == "interrupted":
            return "cancelled", ended.outcome.reason
        return ended.outcome.status, ended.outcome.reason

    def _sweep(self, task: Task, stop: threading.Event) -> tuple[TaskStatus, str | None]:
        sweep = Sweep(**self._state.content(task.id))
        sweep = sweep.model_copy(update={"jobs": {name: job | self._own_keys for name, job in sweep.jobs.items()}})
        deadline = task.deadline or sweep.deadline(time.time(), task.created_at)
        if deadline <= time.time() and task.status == "queued":
            return "failed", "its window closed while the devices were busy"
        folder = self.folder_of_schedule(task.schedule) if task.schedule else SweepFolder(self.folder_of(task))
        folder.take_over()  # nobody is there to mend it, and it holds nothing of a user's
        # A restart must not give a sweep a new deadline, or a second run.
        stored = None if task.schedule else folder.summary()
        run = SweepRun(sweep, folder, stop, max_job_seconds=self._max_job_seconds, service_folder=self.folder)
        self._current = Running(task.id, stop, run)
        summary = run.execute(stored.deadline if stored else deadline)
        if summary.status in ("ok", "failed"):
            return summary.status, " ".join(summary.notes) or None
        return "cancelled", None

    def _keep_schedules(self) -> None:
        for schedule in self._state.schedules():
            window, missed, handled = due(Sweep(**schedule.content), schedule.handled, time.time())
            if handled != schedule.handled:
                missed_start = missed.start if missed else None
                deadline = window.end if window else None
                self._state.advance(schedule, handled, missed_start, deadline)
