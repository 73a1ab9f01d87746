"""A job's line in a sweep's summary, and how it differs from the last run's."""

from typing import Any

from autotune.service.job_process import Ended
from autotune.spec.data import Config
from autotune.spec.sweep_summary import Change, JobSummary


def summarise(job: JobSummary, ended: Ended, before: JobSummary | None) -> JobSummary:
    outcome = ended.outcome
    if job.has_answer and (
        not outcome or outcome.status not in ("ok", "nothing_fits")
    ):  # more time came to nothing, and its first answer stands
        return job
    reason = outcome.reason if outcome else str(ended.error)
    found: Config = {"status": outcome.status if outcome else "failed", "reason": reason}
    if outcome:
        found["trials"] = sum(record.launched for record in outcome.trials)
        found["versions"] = (
            outcome.setup.hardware.versions | {"device": outcome.setup.hardware.name} if outcome.setup else {}
        )
    if outcome and outcome.best:
        found |= outcome.best.model_dump(include={"tokens_per_s", "peak_bytes", "confirmed", "knobs"})
        found["speed_up"] = outcome.speed_up
    found["wants_more_time"] = "the time was" in reason
    job = JobSummary(name=job.name, job=job.job, seconds=job.seconds, **found)
    return job.model_copy(update={"change": _change(before, job) if before else None})


def _change(before: JobSummary, now: JobSummary) -> Change:
    speeds = now.tokens_per_s, before.tokens_per_s
    return Change(
        status_before=before.status,
        tokens_per_s_before=before.tokens_per_s,
        speed_ratio=speeds[0] / speeds[1] if speeds[0] and speeds[1] else None,
        knobs=_differing(before.knobs, now.knobs) if before.knobs and now.knobs else {},
        versions=_differing(before.versions, now.versions) if before.versions and now.versions else {},
        job_keys=list(_differing(before.job, now.job)),
    )


def _differing(before: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    return {key: (before.get(key), now.get(key)) for key in before | now if before.get(key) != now.get(key)}
