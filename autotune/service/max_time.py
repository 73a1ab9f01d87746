"""The longest time that the service's operator allows a job."""

import dataclasses
from pathlib import Path

from autotune.service.job_process import Ended
from autotune.spec.units import format_duration
from autotune.store.run_folder import RunFolder


def allowed_seconds(own_seconds: float | None, max_seconds: float | None) -> float | None:
    """Gives the shorter of a job's own time and the operator's, or None if neither is set."""
    return min(filter(None, (own_seconds, max_seconds)), default=None)


def blaming_max_time(ended: Ended, folder: Path, own_seconds: float | None, max_seconds: float | None) -> Ended:
    """If it was the operator's limit that cut a job short, says so in its reason, its result and its report."""
    is_operators_limit = allowed_seconds(own_seconds, max_seconds) != own_seconds
    if not max_seconds or not is_operators_limit or not ended.ran_out_of_time:
        return ended
    limit = f"(this service's --max-time gives a job at most {format_duration(max_seconds)})"
    if not ended.outcome:
        return dataclasses.replace(ended, error=f"{ended.error} {limit}")
    from autotune.report.page.run import save_run_reports  # it loads pandas, which the service seldom needs

    outcome = ended.outcome.model_copy(update={"reason": f"{ended.outcome.reason} {limit}"})
    RunFolder(folder).save_outcome(outcome)
    save_run_reports(folder, outcome)
    return Ended(outcome)
