"""How a sweep's time is shared out among its jobs. A job's `limit` is its own time, or None if it has none."""

import contextlib
import itertools

from autotune.inputs.job import parse_job
from autotune.inputs.sweep import Sweep
from autotune.service.max_time import allowed_seconds
from autotune.spec.errors import BadInput
from autotune.spec.units import format_duration

# Starting Ray and the ranks and timing one trial takes about this long, so a smaller share would give no answer.
MIN_SHARE = 60.0
_MAX_MIN_SHARE = 16 * MIN_SHARE  # a job that has no answer after this long is itself to blame


def own_seconds(sweep: Sweep) -> dict[str, float | None]:
    """Gives each job's own time, by the job's name."""
    seconds: dict[str, float | None] = dict.fromkeys(sweep.jobs)
    for name, content in sweep.jobs.items():
        with contextlib.suppress(BadInput):  # the job fails when it is checked
            seconds[name] = parse_job({"time": content.get("time")}).time
    return seconds


def warning_for(sweep: Sweep, seconds: float, max_job_seconds: float | None = None) -> str | None:
    """Gives a warning if a new run of the sweep would have too little time in `seconds`."""
    return shortage(seconds, [allowed_seconds(own, max_job_seconds) for own in own_seconds(sweep).values()])


def next_share(seconds: float, limits: list[float | None], min_share: float = MIN_SHARE) -> float:
    """Gives the first job's part of `seconds`. Only as many jobs take part as can each have `min_share`."""
    return fair_share(seconds, limits[: _jobs_that_fit(seconds, limits, min_share)])


def fair_share(seconds: float, limits: list[float | None]) -> float:
    """Gives the first job's part of `seconds`. What a job with a limit of its own cannot use goes to the others."""
    count = len(limits)
    for limit in sorted(filter(None, limits)):
        if limit < seconds / count and count > 1:
            seconds, count = seconds - limit, count - 1
    return min(seconds / count, limits[0] or seconds)


def raised_min_share(too_short: float) -> float:
    """Gives the least that a job gets, once a share has proved too short for any answer."""
    return min(_MAX_MIN_SHARE, max(MIN_SHARE, 2 * too_short))


def shortage(seconds: float, limits: list[float | None]) -> str | None:
    """Gives a warning if `seconds` is too little for these jobs."""
    needed = sum(_needs(limits, MIN_SHARE))
    if len(limits) < 2 or needed <= seconds:
        return None
    count = _jobs_that_fit(seconds, limits, MIN_SHARE)
    return (
        f"{format_duration(max(0, seconds))} is too little for {len(limits)} jobs, since a job needs "
        f"{format_duration(MIN_SHARE)} or more for an answer. They run in order, and there is time for about {count}. "
        f"Give the sweep at least {format_duration(needed)}, or fewer jobs."
    )


def _jobs_that_fit(seconds: float, limits: list[float | None], min_share: float) -> int:
    """Counts the jobs, from the first on, that there is time for. The first always has its turn."""
    totals = itertools.accumulate(_needs(limits, min_share))
    return max(1, sum(total <= seconds for total in totals))


def _needs(limits: list[float | None], min_share: float) -> list[float]:
    return [min(limit or min_share, min_share) for limit in limits]
