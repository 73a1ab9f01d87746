"""Runs a sweep's jobs one after another, and shares the time out among them."""

import threading
import time
from collections.abc import Callable

from autotune.service import webhook
from autotune.service.job_process import Ended, run_job
from autotune.service.job_summary import summarise
from autotune.spec import clock
from autotune.spec.errors import BadInput
from autotune.spec.inputs import Inputs
from autotune.spec.sweep import Sweep
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.spec.transport import unpack_job
from autotune.spec.units import format_duration
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder

_WORTH_ANOTHER_START = 30.0  # seconds
# A restart this soon after `until` is the same night's. It must not take the devices until the next morning.
_SAME_NIGHT = 6 * 3600.0


class SweepRun:
    def __init__(
        self, sweep: Sweep, folder: SweepFolder, stop: threading.Event, say: Callable[[str], None] | None = None
    ) -> None:
        """With `say`, the jobs' progress is shown too."""
        self._sweep, self._folder, self._stop = sweep, folder, stop
        self._say, self._echo = say or (lambda _: None), say is not None

    def execute(self, deadline: float | None = None) -> SweepSummary:
        """Goes on with an unfinished run, or begins a new one. `deadline` is the end of a schedule's window."""
        with self._folder.claimed():
            stored, now = self._folder.summary(), time.time()
            is_overdue = stored and not stored.is_finished and stored.deadline <= now
            if stored and is_overdue and (deadline is not None or self._until_still_holds(stored)):
                self._summary = stored
                for job in stored.jobs:
                    if not job.has_answer and (self._folder.path / job.name).exists():
                        ended = run_job(
                            job.job, self._folder.path / job.name, self._folder.log(job.name), self._stop, 0
                        )
                        self._note(job.name, ended, 0, could_have_longer=False)
                stored = self._finish()
                if deadline == stored.deadline or (deadline is None and now < stored.deadline + _SAME_NIGHT):
                    return stored
            elif stored and stored.is_finished and stored.deadline == deadline:
                return stored  # this window has had its run
            self._begin(stored, deadline or self._sweep.deadline(now))
            self._run_jobs([job.name for job in self._summary.jobs if job.status in ("waiting", "interrupted")])
            if self._summary.deadline - time.time() > _WORTH_ANOTHER_START:
                self._run_jobs([job.name for job in self._summary.jobs if job.wants_more_time])
            return self._finish(is_interrupted=self._stop.is_set())

    def _until_still_holds(self, stored: SweepSummary) -> bool:
        """Whoever has given another `until` since wants the sweep to go on."""
        ends = map(self._sweep.deadline, (stored.started_at, stored.deadline - 60))
        return self._sweep.until is not None and any(abs(end - stored.deadline) < 60 for end in ends)

    def _begin(self, stored: SweepSummary | None, deadline: float) -> None:
        resumed = stored if stored and not stored.is_finished else None
        earlier = {job.name: job for job in resumed.jobs} if resumed else {}
        self._summary = SweepSummary(
            name=self._sweep.name,
            status="running",
            started_at=resumed.started_at if resumed else time.time(),
            deadline=deadline,
            last_run=resumed.last_run if resumed else self._folder.archive(stored) if stored else None,
            jobs=[self._opened(name, earlier.get(name)) for name in self._sweep.jobs],
        )
        self._folder.save(self._summary)
        verb, end = "Resuming" if resumed else "Starting", clock.show_moment(deadline, self._sweep.zone)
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
            folder, last = self._folder.path / name, self._folder.path / (self._summary.last_run or "") / name
            warm = {"warm_start": str(last)} if self._summary.last_run and (last / "result.json").exists() else {}
            ended = run_job(warm | content, folder, self._folder.log(name), self._stop, started + share, self._echo)
            self._note(name, ended, time.time() - started, could_have_longer=share != limits[0])

    def _note(self, name: str, ended: Ended, seconds: float, could_have_longer: bool) -> None:
        last_run = self._folder.summary(self._summary.last_run) if self._summary.last_run else None
        before = next((job for job in last_run.jobs if job.name == name), None) if last_run else None
        jobs = list(self._summary.jobs)
        position = [job.name for job in jobs].index(name)
        job = summarise(jobs[position], ended, before)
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
        if not is_interrupted:
            late = {"status": "failed", "reason": "The time was up before it had finished. Give the sweep longer."}
            jobs = [job.model_copy(update=late) if job.status == "waiting" else job for job in jobs]
        status = "interrupted" if is_interrupted else "ok" if all(job.has_answer for job in jobs) else "failed"
        summary = self._summary.model_copy(update={"status": status, "jobs": jobs, "ended_at": time.time()})
        save_sweep_reports(self._folder.path, summary)
        if self._sweep.webhook and not is_interrupted and (problem := webhook.send(self._sweep.webhook, summary)):
            summary = summary.model_copy(update={"notes": [problem]})
            save_sweep_reports(self._folder.path, summary)
        self._folder.save(summary)  # last, so that a sweep which is killed before its webhook sends it when resumed
        return summary


def fair_share(seconds: float, limits: list[float | None]) -> float:
    """The first job's part of `seconds`. What a job with a limit of its own cannot use goes to the others."""
    count = len(limits)
    for limit in sorted(filter(None, limits)):
        if limit < seconds / count and count > 1:
            seconds, count = seconds - limit, count - 1
    return min(seconds / count, limits[0] or seconds)
