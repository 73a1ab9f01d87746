"""A sweep's page, and its CSV."""

import html
from pathlib import Path

import pandas as pd

from autotune.inputs import clock
from autotune.knobs.registry import describe
from autotune.report import sweep as words
from autotune.report.page import cells, style
from autotune.report.page.render import Cell, Chart, Page, Table, render_page
from autotune.report.summary import CPU_WARNING, Section, status_name, without_empty
from autotune.report.table import as_csv
from autotune.spec.atomic import write_text
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.spec.units import format_duration


def save_sweep_reports(folder: Path, summary: SweepSummary) -> None:
    """Writes a sweep's summary.csv and report.html."""
    table = pd.DataFrame([words.csv_row(job) for job in summary.jobs]).convert_dtypes()
    write_text(folder / "summary.csv", as_csv(table))
    write_text(folder / "report.html", render_page(_page(summary)))


def _page(summary: SweepSummary) -> Page:
    when = f"Started {clock.show_moment(summary.started_at, clock.zone_of(None))}"
    if summary.ended_at:
        when += f", and took {format_duration(summary.ended_at - summary.started_at)}"
    trained = [job for job in summary.jobs if job.tokens_per_s]
    lacking = [f"{job.name}: {words.why_no_config(job)}" for job in summary.jobs if not job.has_answer]
    columns = ["job", "status", "tokens/s", "speed-up", "peak", "trials", "against the last run", "notes"]
    warnings = list(summary.notes)
    if any(job.versions.get("device") == "CPU" for job in summary.jobs):
        warnings.insert(0, CPU_WARNING)
    return Page(
        headline=words.sweep_headline(summary),
        job=when,
        warnings=warnings,
        next_steps=without_empty([words.what_to_do(summary, None)]),
        answer=[Section("Without an answer", lacking)],
        charts=[_speeds(trained)] if trained else [],
        table=Table("Jobs", columns, [_row(job) for job in summary.jobs], "A job's name opens its own report."),
    )


def _speeds(jobs: list[JobSummary]) -> Chart:
    speeds = {
        "the last run": ([job.change.tokens_per_s_before if job.change else None for job in jobs], style.QUIET),
        "this run": ([job.tokens_per_s for job in jobs], style.MEASURED),
    }
    names = [html.escape(job.name) for job in jobs]
    data = [
        {"type": "bar", "name": name, "x": names, "y": values, "marker": {"color": colour}}
        for name, (values, colour) in speeds.items()
        if any(values)
    ]
    plot = style.plot(data, "", "tokens/s", xaxis={"type": "category"}, bargap=0.4)
    return Chart("Speed of each answer", "From one night to the next, a few percent mean nothing.", ["measured"], plot)


def _row(job: JobSummary) -> list[Cell]:
    gain = job.speed_up
    ratio = job.change.speed_ratio if job.change else None
    return [
        Cell(job.name, link=f"{job.name}/report.html" if job.trials else None),
        Cell(status_name(job.status)),
        cells.speed(job.tokens_per_s),
        Cell(f"{gain.ratio:.2f}x ({gain.low:.2f} to {gain.high:.2f})", gain.ratio) if gain else Cell(""),
        cells.size(job.peak_bytes),
        Cell(str(job.trials), job.trials),
        Cell(f"{ratio:.2f}x", ratio) if ratio else Cell(""),
        Cell(_notes(job), more=describe(job.knobs)),
    ]


def _notes(job: JobSummary) -> str:
    if job.status != "ok":
        return words.why_no_config(job)
    return "; ".join(words.differences(job.change)) if job.change else ""
