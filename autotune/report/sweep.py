"""A sweep's summary in words, and as a table."""

from autotune.report.summary import Section
from autotune.spec.knobs import describe, show_value
from autotune.spec.sweep_summary import Change, JobSummary, SweepSummary
from autotune.spec.units import format_duration, format_size


def sweep_headline(summary: SweepSummary) -> str:
    answered = sum(job.has_answer for job in summary.jobs)
    ending = ", so far" if not summary.is_finished else ""
    return f"Sweep {summary.name}: {answered} of {len(summary.jobs)} jobs have an answer{ending}"


def sweep_sections(summary: SweepSummary) -> list[Section]:
    sections = [Section(f"{job.name}: {job.status}", [*_result(job), *changes(job.change)]) for job in summary.jobs]
    return sections + [Section("Notes", summary.notes)] * bool(summary.notes)


def sweep_text(summary: SweepSummary) -> str:
    return "\n".join(
        [sweep_headline(summary), *(f"{job.name}: {job.status}, {_result(job)[0]}" for job in summary.jobs)]
    )


def changes(change: Change | None) -> list[str]:
    if not change:
        return []
    speed = f"{change.speed_ratio:.2f}x the speed" if change.speed_ratio else f"it was {change.status_before}"
    lines = [f"since the last run: {speed}"]
    for title, differing in (("knobs", change.knobs), ("versions", change.versions)):
        lines += [f"{title} that differ: {_pairs(differing)}"] * bool(differing)
    return lines + [f"the job itself differs in: {', '.join(change.job_keys)}"] * bool(change.job_keys)


def _pairs(differing: dict[str, tuple[object, object]] | dict[str, tuple[str | None, str | None]]) -> str:
    def shown(value: object) -> str:
        return "none" if value is None else show_value(value) if isinstance(value, bool) else str(value)

    return ", ".join(f"{name} {shown(before)} -> {shown(now)}" for name, (before, now) in differing.items())


def _result(job: JobSummary) -> list[str]:
    if not job.tokens_per_s:
        return ["nothing fits: its report says what would" if job.has_answer else job.reason or "not started"]
    gain = job.speed_up
    parts = [
        f"{job.tokens_per_s:,.0f} tokens/s" + " (not confirmed)" * (not job.confirmed),
        *([f"{gain.ratio:.2f}x its baseline ({gain.low:.2f} to {gain.high:.2f})"] if gain else []),
        f"peak {format_size(job.peak_bytes or 0)}",
        f"{job.trials} trials in {format_duration(job.seconds)}",
    ]
    return [", ".join(parts), describe(job.knobs)]


def csv_row(job: JobSummary) -> dict[str, object]:
    change = job.change
    return job.model_dump(
        include={"name", "status", "tokens_per_s", "peak_bytes", "confirmed", "trials", "seconds"}
    ) | {
        "speed_up": job.speed_up.ratio if job.speed_up else None,
        "speed_against_last_run": change.speed_ratio if change else None,
        "versions_that_differ": _pairs(change.versions) if change else None,
        "knobs": describe(job.knobs),
        "reason": job.reason,
    }
