"""A job's line in a sweep's summary, and how it differs from the last run's."""

from typing import Any

from autotune.report.shortfall import shortfall_of_run
from autotune.service.job_process import Ended
from autotune.spec.data import Config
from autotune.spec.outcome import Outcome
from autotune.spec.sweep_summary import Change, JobSummary


def summarise(job: JobSummary, ended: Ended, before: JobSummary | None) -> JobSummary:
    """Gives a job's line after one more start. `before` is its line in the sweep's last run."""
    outcome = ended.outcome
    brought_an_answer = outcome is not None and outcome.status in ("ok", "nothing_fits")
    if job.has_answer and not brought_an_answer:  # more time came to nothing, so its first answer stands
        return job
    found = _fields_of(outcome) if outcome else {"status": "failed", "reason": ended.error}
    job = JobSummary(name=job.name, job=job.job, seconds=job.seconds, wants_more_time=ended.ran_out_of_time, **found)
    return job.model_copy(update={"change": _change(before, job) if before else None})


def _fields_of(outcome: Outcome) -> Config:
    launched = [record for record in outcome.trials if record.launched]
    found: Config = {"status": outcome.status, "reason": outcome.reason, "trials": len(launched)}
    found["launches"] = len(launched) + len([record for record in outcome.confirmation if record.launched])
    found["shortfall"] = shortfall_of_run(outcome)
    if outcome.setup:
        found["versions"] = outcome.setup.hardware.versions | {"device": outcome.setup.hardware.name}
    if outcome.best:
        found |= outcome.best.model_dump(include={"tokens_per_s", "peak_bytes", "confirmed", "knobs"})
        found["speed_up"] = outcome.speed_up
    return found


def _change(before: JobSummary, now: JobSummary) -> Change:
    return Change(
        status_before=before.status,
        tokens_per_s_before=before.tokens_per_s,
        speed_ratio=now.tokens_per_s / before.tokens_per_s if now.tokens_per_s and before.tokens_per_s else None,
        knobs=differing(before.knobs, now.knobs) if before.knobs and now.knobs else {},
        versions=differing(before.versions, now.versions) if before.versions and now.versions else {},
        job_keys=list(differing(before.job, now.job)),
    )


def differing(before: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    """Gives both values of each key in which two mappings differ."""
    return {key: (before.get(key), now.get(key)) for key in before | now if before.get(key) != now.get(key)}
