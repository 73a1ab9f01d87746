"""Runs a sweep's jobs one after another, and shares the time out among them."""

import threading
import time
from collections.abc import Callable

from autotune.inputs import clock
from autotune.inputs.inputs import Inputs
from autotune.inputs.sweep import Sweep
from autotune.inputs.transport import unpack_job
from autotune.service import webhook
from autotune.service.job_process import Ended, run_job
from autotune.service.job_summary import summarise
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.spec.units import format_duration
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder

_WORTH_ANOTHER_START = 30.0  # seconds; less would go to starting Ray and the ranks
_MINUTE = 60  # `until` is no more exact than this
# A restart this soon after `until` is the same night's. It must not take the devices until the next morning.
_SAME_NIGHT = 6 * 3600.0


class SweepRun:
    """One run of a sweep in its folder. Jobs that ran out of time get what is left at the end."""

    def __init__(
        self, sweep: Sweep, folder: SweepFolder, stop: threading.Event, say: Callable[[str], None] | None = None
    ) -> None:
        """With `say`, the jobs' progress is shown too."""
        self._sweep, self._folder, self._stop = sweep, folder, stop
        self._say = say or (lambda _: None)
        self._echo = say is not None

    def execute(self, deadline: float | None = None) -> SweepSummary:
        """Goes on with an unfinished run, or begins a new one. `deadline` is the end of a schedule's window."""
        with self._folder.claimed():
            stored, now = self._folder.summary(), time.time()
            if stored and self._is_overdue(stored, deadline, now):
                stored = self._close_overdue(stored)
                is_same_night = deadline is None and now < stored.deadline + _SAME_NIGHT
                if is_same_night:
                    return stored
            if stored and stored.is_finished and stored.deadline == deadline:
                return stored  # this window has had its run, which may be the one that was just closed
            self._begin(stored, deadline or self._sweep.deadline(now))
            self._run_jobs([job.name for job in self._summary.jobs if job.status in ("waiting", "interrupted")])
            if self._summary.deadline - time.time() > _WORTH_ANOTHER_START:
                self._run_jobs([job.name for job in self._summary.jobs if job.wants_more_time])
            return self._finish(is_interrupted=self._stop.is_set())

    def _is_overdue(self, stored: SweepSummary, window_end: float | None, now: float) -> bool:
        """Tells whether an unfinished run's deadline has passed for good. A duration starts anew when it resumes."""
        if stored.is_finished or now < stored.deadline:
            return False
        return window_end is not None or self._until_still_holds(stored)

    def _until_still_holds(self, stored: SweepSummary) -> bool:
        """Whoever has given another `until` since wants the sweep to go on."""
        if self._sweep.until is None:
            return False
        ends = [self._sweep.deadline(start) for start in (stored.started_at, stored.deadline - _MINUTE)]
        return any(abs(end - stored.deadline) < _MINUTE for end in ends)

    def _close_overdue(self, stored: SweepSummary) -> SweepSummary:
        """Ends a run whose time has passed. Its jobs answer from the records that they have."""
        self._summary = stored
        for job in stored.jobs:
            folder = self._folder.path / job.name
            if not job.has_answer and folder.exists():
                ended = run_job(job.job, folder, self._folder.log(job.name), self._stop, deadline=0)
                self._note(job.name, ended, seconds=0, could_have_longer=False)
        return self._finish()

    def _begin(self, stored: SweepSummary | None, deadline: float) -> None:
        earlier: dict[str, JobSummary] = {}
        if stored and not stored.is_finished:
            verb, started_at, last_run = "Resuming", stored.started_at, stored.last_run
            earlier = {job.name: job for job in stored.jobs}
        else:
            verb, started_at = "Starting", time.time()
            last_run = self._folder.archive(stored) if stored else None
        self._summary = SweepSummary(
            name=self._sweep.name,
            status="running",
            started_at=started_at,
            deadline=deadline,
            last_run=last_run,
            jobs=[self._opened(name, earlier.get(name)) for name in self._sweep.jobs],
        )
        self._folder.save(self._summary)
        end = clock.show_moment(deadline, self._sweep.zone)
        self._say(f"{verb} {len(self._sweep.jobs)} jobs in {self._folder.path}, until {end}")

    def _opened(self, name: str, earlier: JobSummary | None) -> JobSummary:
        """A job with bad input fails now, while someone may still be watching, and takes no share of the time."""
        content = self._sweep.jobs[name]
        if earlier and earlier.has_answer and earlier.job == content:
            return earlier
        try:
            identity = Inputs.read(unpack_job(content)).identity()
            if earlier and RunFolder(self._folder.path / name).differences(identity):
                self._folder.set_aside(name)  # the job was edited since it began
        except (BadInput, OSError) as error:
            self._say(f"{name} cannot run: {error}")
            return JobSummary(name=name, job=content, status="failed", reason=str(error))
        return JobSummary(name=name, job=content, seconds=earlier.seconds if earlier else 0.0)

    def _run_jobs(self, names: list[str]) -> None:
        for position, name in enumerate(names):
            content, started = self._sweep.jobs[name], time.time()
            left = self._summary.deadline - started
            if self._stop.is_set() or left <= 0:
                return
            limits = [unpack_job(self._sweep.jobs[later]).time for later in names[position:]]
            share = fair_share(left, limits)
            self._say(f"\n{name} ({position + 1} of {len(names)}) has up to {format_duration(share)}")
            folder, log = self._folder.path / name, self._folder.log(name)
            ended = run_job(self._warm_start(name) | content, folder, log, self._stop, started + share, self._echo)
            has_own_limit = share == limits[0]
            self._note(name, ended, time.time() - started, could_have_longer=not has_own_limit)

    def _warm_start(self, name: str) -> Config:
        """Gives the job key that starts a job from its answer in the last run, if it had one."""
        if not self._summary.last_run:
            return {}
        last = RunFolder(self._folder.path / self._summary.last_run / name)
        return {"warm_start": str(last.path)} if last.has_outcome() else {}

    def _in_last_run(self, name: str) -> JobSummary | None:
        last_run = self._folder.summary(self._summary.last_run) if self._summary.last_run else None
        if not last_run:
            return None
        return next((job for job in last_run.jobs if job.name == name), None)

    def _note(self, name: str, ended: Ended, seconds: float, could_have_longer: bool) -> None:
        jobs = list(self._summary.jobs)
        position = [job.name for job in jobs].index(name)
        job = summarise(jobs[position], ended, self._in_last_run(name))
        jobs[position] = job.model_copy(
            update={
                "seconds": job.seconds + seconds,
                "status": "interrupted" if self._stop.is_set() and not job.has_answer else job.status,
                "wants_more_time": job.wants_more_time and could_have_longer,
            }
        )
        self._summary = self._summary.model_copy(update={"jobs": jobs})
        self._folder.save(self._summary)

    def _finish(self, is_interrupted: bool = False) -> SweepSummary:
        from autotune.report.page.sweep import save_sweep_reports

        jobs = self._summary.jobs
        if is_interrupted:
            status = "interrupted"
        else:
            late = {"status": "failed", "reason": "The time was up before it had finished. Give the sweep longer."}
            jobs = [job.model_copy(update=late) if job.status == "waiting" else job for job in jobs]
            status = "ok" if all(job.has_answer for job in jobs) else "failed"
        summary = self._summary.model_copy(update={"status": status, "jobs": jobs, "ended_at": time.time()})
        save_sweep_reports(self._folder.path, summary)
        problem = webhook.send(self._sweep.webhook, summary) if self._sweep.webhook and not is_interrupted else None
        if problem:
            summary = summary.model_copy(update={"notes": [problem]})
            save_sweep_reports(self._folder.path, summary)
        self._folder.save(summary)  # last, so that a sweep which is killed before its webhook sends it when resumed
        return summary


def fair_share(seconds: float, limits: list[float | None]) -> float:
    """Gives the first job's part of `seconds`. What a job with a limit of its own cannot use goes to the others."""
    count = len(limits)
    for limit in sorted(filter(None, limits)):
        if limit < seconds / count and count > 1:
            seconds, count = seconds - limit, count - 1
    return min(seconds / count, limits[0] or seconds)
