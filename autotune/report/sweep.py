"""A sweep's summary in words, and as a table."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from autotune.knobs.registry import describe, show_value
from autotune.report import next_steps
from autotune.report.summary import Place, Section, status_name, without_empty
from autotune.spec.sweep_summary import Change, JobSummary, SweepSummary
from autotune.spec.units import counted, format_duration, format_size
from autotune.store.migrations import in_todays_words

_CSV_FIELDS = {"name", "status", "tokens_per_s", "peak_bytes", "confirmed", "trials", "seconds"}
_MAX_REPEATS = 3


def sweep_headline(summary: SweepSummary) -> str:
    """Says how many of a sweep's jobs have an answer."""
    answered = [job for job in summary.jobs if job.has_answer]
    ending = "" if summary.is_finished else ", so far"
    verb = "has" if len(answered) == 1 or len(summary.jobs) == 1 else "have"
    return f"Sweep {summary.name}: {len(answered)} of {counted(len(summary.jobs), 'job')} {verb} an answer{ending}"


def what_to_do(summary: SweepSummary, folder: Path | None) -> Section:
    """Says where each job's answer is, and how to get those that are missing."""
    statuses = {job.status for job in summary.jobs}
    report = folder / "JOB" / "report.html" if folder else "the job's report"
    lines = []
    if "ok" in statuses:
        lines.append(f"Open {report} for a job's config, and for what to change to train with it.")
    if "nothing_fits" in statuses:
        lines.append(f"Where nothing fits, {report} says what would.")
    if not summary.is_finished:
        lines.append("This sweep has not finished. If it has stopped, run the same command again, and it goes on.")
    elif summary.status == "failed":
        lines.append("For the jobs without an answer, fix the causes below, and run the sweep again.")
    return Section(next_steps.TITLE, lines, Place.NEXT_STEPS)


def sweep_sections(summary: SweepSummary, folder: Path | None = None) -> list[Section]:
    """Gives what to do, a section for each job, and one for the sweep's notes."""
    sections = without_empty([what_to_do(summary, folder)])
    for job in _with_repeats_joined(summary.jobs):
        lines = [_result(job)]
        if job.tokens_per_s:
            lines.append(describe(job.knobs))
        if job.change:
            lines += [_since_the_last_run(job.change), *differences(job.change)]
        sections.append(Section(f"{job.name}: {status_name(job.status)}", lines))
    if summary.notes:
        sections.append(Section("Notes", summary.notes))
    return sections


def sweep_text(summary: SweepSummary) -> str:
    """Gives the headline and a line for each job, for a chat message."""
    jobs = [f"{job.name}: {status_name(job.status)}, {_result(job)}" for job in _with_repeats_joined(summary.jobs)]
    return "\n".join([sweep_headline(summary), *jobs])


def _with_repeats_joined(jobs: list[JobSummary]) -> list[JobSummary]:
    """Makes one line of many jobs in a row that lack an answer for the same reason, so that they bury no answer."""
    lines = []
    for _, group in itertools.groupby(jobs, key=lambda job: (job.status, job.reason)):
        alike = list(group)
        first = alike[0]
        if first.has_answer or len(alike) <= _MAX_REPEATS or any(job.tokens_per_s for job in alike):
            lines += alike
        else:
            name = f"{first.name} to {alike[-1].name} ({len(alike)} jobs)"
            lines.append(first.model_copy(update={"name": name, "change": None}))
    return lines


def _since_the_last_run(change: Change) -> str:
    if change.speed_ratio:
        return f"since the last run: {change.speed_ratio:.2f}x the speed"
    return f"since the last run: its status was {status_name(change.status_before)}"


def differences(change: Change) -> list[str]:
    """Says which knobs, versions and job keys are not as they were in the sweep's last run."""
    lines = []
    if change.knobs:
        lines.append(f"knobs that differ: {_before_and_now(change.knobs)}")
    if change.versions:
        lines.append(f"versions that differ: {_before_and_now(change.versions)}")
    if change.job_keys:
        lines.append(f"the job itself differs in: {', '.join(change.job_keys)}")
    return lines


def _before_and_now(differing: Mapping[str, tuple[object, object]]) -> str:
    return ", ".join(f"{name} {_show(before)} -> {_show(now)}" for name, (before, now) in differing.items())


def _show(value: object) -> str:
    if value is None:
        return "none"
    return show_value(value) if isinstance(value, bool) else str(value)


def why_no_config(job: JobSummary) -> str:
    """Says why a job has no config to show. Where nothing fits, that is the memory limit."""
    if job.status != "nothing_fits":
        return in_todays_words(job.reason or "not started")
    if job.shortfall:
        return job.shortfall
    limit = job.job.get("memory")  # an earlier release stored no shortfall
    return f"every config needs more than {limit or 'its memory limit'}"


def _result(job: JobSummary) -> str:
    if not job.tokens_per_s:
        return why_no_config(job)
    text = f"{job.tokens_per_s:,.0f} tokens/s"
    if not job.confirmed:
        text += " (not confirmed)"
    gain = job.speed_up
    if gain:
        text += f", {gain.ratio:.2f}x the speed of its baseline ({gain.low:.2f} to {gain.high:.2f})"
    effort = f"{counted(job.trials, 'trial')} in {format_duration(job.seconds)}"
    return f"{text}, peak {format_size(job.peak_bytes or 0)}, {effort}"


def csv_row(job: JobSummary) -> dict[str, object]:
    """Gives a job's row of summary.csv."""
    change = job.change
    return job.model_dump(include=_CSV_FIELDS) | {
        "speed_up": job.speed_up.ratio if job.speed_up else None,
        "speed_against_last_run": change.speed_ratio if change else None,
        "versions_that_differ": _before_and_now(change.versions) if change else None,
        "knobs": describe(job.knobs),
        "reason": job.reason,
    }
