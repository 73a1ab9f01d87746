"""Runs a sweep's jobs one after another, and shares the time out among them."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from autotune.inputs import clock
from autotune.inputs.inputs import Inputs
from autotune.inputs.sweep import Sweep
from autotune.inputs.transport import unpack_job
from autotune.inputs.waiting import GaveUp, wait_for
from autotune.service import shares, webhook
from autotune.service.job_process import NO_TIME, Ended, run_job
from autotune.service.job_summary import summarise
from autotune.service.max_time import allowed_seconds, blaming_max_time
from autotune.service.time_limit import TimeLimit
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.stop import StopCause
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.spec.units import format_duration
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder

_WORTH_ANOTHER_START = 30.0  # seconds; less would go to starting Ray and the ranks
_WORTH_A_FIRST_START = 10.0  # seconds; less would go to starting the job's process
_SECONDS_TO_CHECK = 60.0  # all jobs' inputs at the start; those that are left are checked in their turn
_SECONDS_TO_REPORT = 5.0
_MAX_SHARE_OF_A_CHORE = 0.1  # of a short sweep, for checking or for reporting
_MINUTE = 60  # `until` is no more exact than this
# A restart this soon after `until` is the same night's. It must not take the devices until the next morning.
_SAME_NIGHT = 6 * 3600.0


class SweepRun:
    """One run of a sweep in its folder. Jobs that ran out of time get what is left at the end."""

    def __init__(
        self,
        sweep: Sweep,
        folder: SweepFolder,
        stop: threading.Event,
        say: Callable[[str], None] | None = None,
        max_job_seconds: float | None = None,
        service_folder: Path | None = None,
    ) -> None:
        """With `say`, the jobs' progress is shown too. A service gives its longest time for a job, and its folder."""
        self.running_job: str | None = None
        self._service_folder = service_folder
        self._sweep, self._folder, self._stop = sweep, folder, stop
        self._say = say or (lambda _: None)
        self._echo = say is not None
        self._max_job_seconds = max_job_seconds
        self._own_seconds = shares.own_seconds(sweep)
        self._min_share = shares.MIN_SHARE
        self._checked: set[str] = set()

    def execute(self, deadline: float | None = None, asked_at: float | None = None) -> SweepSummary:
        """Goes on with an unfinished run, or begins a new one.

        `deadline` is the end of a schedule's window. Without one, the time counts from `asked_at`, or from now.
        """
        with self._folder.claimed():
            stored, now = self._folder.summary(), time.time()
            if stored and self._is_overdue(stored, deadline, now):
                stored = self._close_overdue(stored)
                is_same_night = deadline is None and now < stored.deadline + _SAME_NIGHT
                if is_same_night or self._stop.is_set():
                    return stored
            if stored and stored.is_finished and stored.deadline == deadline:
                return stored  # this window has had its run, which may be the one that was just closed
            self._begin(stored, deadline or self._sweep.deadline(asked_at or now))
            self._check_jobs()
            self._warn_of_shortage()
            reporting = _SECONDS_TO_REPORT + (webhook.MAX_SECONDS if self._sweep.webhook else 0)
            jobs_end = self._summary.deadline - self._time_for_a_chore(reporting)
            self._run_jobs(self._waiting(), jobs_end, _WORTH_A_FIRST_START)
            if jobs_end - time.time() > _WORTH_ANOTHER_START:
                cut_short = [job.name for job in self._summary.jobs if job.wants_more_time]
                self._run_jobs(cut_short, jobs_end, _WORTH_ANOTHER_START)
            return self._finish()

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
            if not job.has_answer and self._folder.owns(job.name) and not self._stop.is_set():
                folder, log = self._folder.job_folder(job.name), self._folder.log(job.name)
                ended = run_job(job.job, folder, log, self._stop, TimeLimit(ends_at=0))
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
        """Gives a job's line at the start. One that has its answer keeps it, unless the job was edited."""
        content = self._sweep.jobs[name]
        if earlier and earlier.has_answer and earlier.job == content:
            return earlier
        return JobSummary(name=name, job=content, seconds=earlier.seconds if earlier else 0.0)

    def _check_jobs(self) -> None:
        """A job with bad input fails now, while someone may still be watching, and takes no share of the time."""
        until = time.time() + self._time_for_a_chore(_SECONDS_TO_CHECK)
        with contextlib.suppress(GaveUp):
            for name in self._waiting():
                self._check_job(name, until)
        self._folder.save(self._summary)

    def _check_job(self, name: str, until: float) -> None:
        """Reads a job's files, and fails the job if it cannot run. Raises `GaveUp` if that is not done by `until`."""

        def must_give_up() -> bool:
            return self._stop.is_set() or time.time() > until

        if must_give_up():
            raise GaveUp
        try:
            self._folder.check_job(name)
            identity = wait_for(lambda: Inputs.read(unpack_job(self._sweep.jobs[name])).identity(), must_give_up)
            if RunFolder(self._folder.path / name).differences(identity):  # the job was edited since it began
                self._folder.set_aside(name)
                self._update(name, seconds=0.0)
        except (BadInput, OSError) as error:
            self._say(f"{name} cannot run: {error}")
            self._update(name, status="failed", reason=str(error))
        self._checked.add(name)

    def _warn_of_shortage(self) -> None:
        limits = [self._limit(name) for name in self._waiting()]
        warning = shares.shortage(self._summary.deadline - time.time(), limits)
        if warning:
            self._say(f"Warning: {warning}")
            self._summary = self._summary.model_copy(update={"notes": [warning]})
            self._folder.save(self._summary)

    def _run_jobs(self, names: list[str], jobs_end: float, worth_a_start: float) -> None:
        for position, name in enumerate(names):
            started = time.time()
            left = jobs_end - started
            is_too_late = left <= 0 or (position > 0 and left < worth_a_start)
            if self._stop.is_set() or is_too_late:
                return
            limits = [self._limit(later) for later in names[position:]]
            share = shares.next_share(left, limits, self._min_share)
            self._say(f"\n{name} ({position + 1} of {len(names)}) has up to {format_duration(share)}")
            self.running_job = name
            ended = self._run_job(name, started + share)
            has_own_limit = share == limits[0]
            if has_own_limit:
                folder = self._folder.path / name
                ended = blaming_max_time(ended, folder, self._own_seconds[name], self._max_job_seconds)
            self._note(name, ended, time.time() - started, could_have_longer=not has_own_limit)
            self.running_job = None
            if self._line(name).wants_more_time and not any(job.has_answer for job in self._summary.jobs):
                self._min_share = shares.raised_min_share(share)  # or the next would fare no better

    def _run_job(self, name: str, share_ends: float) -> Ended:
        if name not in self._checked:
            try:
                self._check_job(name, share_ends)
            except GaveUp:
                return Ended(None, "The time was up while its files were being read.", cause=StopCause.TIME_UP)
            if self._line(name).status == "failed":
                return Ended(None, self._line(name).reason, is_bad_input=True)
        try:
            folder = self._folder.job_folder(name)
        except BadInput as error:  # the user has made a folder of that name since the start
            return Ended(None, str(error), is_bad_input=True)
        content = self._warm_start(name) | self._sweep.jobs[name]
        log, limit = self._folder.log(name), TimeLimit.gone_by(share_ends)
        return run_job(content, folder, log, self._stop, limit, self._echo, service_folder=self._service_folder)

    def _limit(self, name: str) -> float | None:
        """Gives what is left of a job's own time after its earlier turns, or None if it has no such limit."""
        allowed = allowed_seconds(self._own_seconds[name], self._max_job_seconds)
        return max(NO_TIME, allowed - self._line(name).seconds) if allowed else None

    def _time_for_a_chore(self, seconds: float) -> float:
        left = max(0, self._summary.deadline - time.time())
        return min(seconds, _MAX_SHARE_OF_A_CHORE * left)

    def _warm_start(self, name: str) -> Config:
        """Gives the job key that starts a job from its answer in the last run, if that can be read."""
        if not self._summary.last_run:
            return {}
        last = RunFolder(self._folder.path / self._summary.last_run / name)
        try:
            last.outcome()
        except BadInput:
            return {}
        return {"warm_start": str(last.path)}

    def _in_last_run(self, name: str) -> JobSummary | None:
        try:
            last_run = self._folder.summary(self._summary.last_run) if self._summary.last_run else None
        except BadInput:  # a comparison is not worth this run's answers
            return None
        if not last_run:
            return None
        return next((job for job in last_run.jobs if job.name == name), None)

    def _waiting(self) -> list[str]:
        return [job.name for job in self._summary.jobs if job.status == "waiting"]

    def _line(self, name: str) -> JobSummary:
        return next(job for job in self._summary.jobs if job.name == name)

    def _update(self, name: str, /, **changes: object) -> None:
        jobs = [job.model_copy(update=changes) if job.name == name else job for job in self._summary.jobs]
        self._summary = self._summary.model_copy(update={"jobs": jobs})

    def _note(self, name: str, ended: Ended, seconds: float, could_have_longer: bool) -> None:
        job = summarise(self._line(name), ended, self._in_last_run(name))
        changes = {
            "seconds": job.seconds + seconds,
            "status": "interrupted" if self._stop.is_set() and not job.has_answer else job.status,
            "wants_more_time": job.wants_more_time and could_have_longer,
        }
        self._update(name, **dict(job) | changes)
        self._folder.save(self._summary)

    def _finish(self) -> SweepSummary:
        from autotune.report.page.sweep import save_sweep_reports

        interrupted = self._summary.model_copy(update={"status": "interrupted", "ended_at": time.time()})
        summary = interrupted if self._stop.is_set() else _concluded(self._summary)
        save_sweep_reports(self._folder.path, summary)
        has_news = self._sweep.webhook and summary.is_finished
        problem = webhook.send(str(self._sweep.webhook), summary, self._stop) if has_news else None
        if problem:
            # A sweep that is stopped before its webhook has the news stays unfinished, and sends it when resumed.
            with_problem = summary.model_copy(update={"notes": [*summary.notes, problem]})
            summary = interrupted if self._stop.is_set() else with_problem
            save_sweep_reports(self._folder.path, summary)
        self._folder.save(summary)  # last, so that the same holds for a sweep that is killed
        return summary


def _concluded(summary: SweepSummary) -> SweepSummary:
    """Gives the summary of a run that has come to its end."""
    late = {"status": "failed", "reason": "The time was up before it had finished. Give the sweep longer."}
    jobs = [job.model_copy(update=late) if job.status == "waiting" else job for job in summary.jobs]
    has_all_answers = all(job.has_answer for job in jobs)
    return summary.model_copy(
        update={
            "status": "ok" if has_all_answers else "failed",
            "jobs": jobs,
            "ended_at": time.time(),
            "notes": [] if has_all_answers else summary.notes,  # a warning of too little time has then proved wrong
        }
    )
