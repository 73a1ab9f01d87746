"""A run's page."""

import os
import re
from dataclasses import replace
from pathlib import Path

from autotune.knobs.registry import describe
from autotune.predict import fit
from autotune.report import summary
from autotune.report.page import cells, charts, trial_charts
from autotune.report.page.config_box import config_box
from autotune.report.page.render import Cell, Chart, Figure, Page, Table, placed, render_page
from autotune.report.table import as_csv, trial_table
from autotune.spec.atomic import write_text
from autotune.spec.outcome import Best, Outcome
from autotune.spec.record import Record
from autotune.spec.units import format_size
from autotune.store.migrations import in_todays_words

# These two keep the page small, however many trials fail.
_MAX_LOGS = 100
_MAX_LOG_BYTES = 3000
_MAX_CLOSEST_SHOWN = 6  # as many bars as are easily compared
_LOG_PATH = re.compile(r"trials/\d+/rank\d+\.log")  # a record must not lead the page to any other file


def save_run_reports(folder: Path, outcome: Outcome) -> None:
    """Writes a run's trials.csv and report.html."""
    write_text(folder / "trials.csv", as_csv(trial_table(outcome.trials)))
    page = replace(top_of_run(outcome), charts=_charts(outcome), table=_table(outcome, folder))
    write_text(folder / "report.html", render_page(page))


def top_of_run(outcome: Outcome) -> Page:
    """Lays out a run's answer, without the charts and the table."""
    best = outcome.best
    sections = summary.sections(outcome)
    return Page(
        headline=summary.headline(outcome),
        job=summary.describe_setup(outcome.setup) if outcome.setup else outcome.reason,
        modelled=placed(sections, summary.Place.FIRST),
        warnings=_warnings(outcome),
        next_steps=placed(sections, summary.Place.NEXT_STEPS),
        figures=_figures(outcome, best) if best else [],
        answer=placed(sections, summary.Place.TOP),
        config=config_box("ds_config.json", best.ds_config) if best else None,
        details=placed(sections, summary.Place.BELOW),
    )


def _warnings(outcome: Outcome) -> list[str]:
    if not outcome.setup:
        return []  # the reason then stands in the job's place
    warnings = []
    if outcome.status == "failed":
        warnings.append(in_todays_words(outcome.reason))
    if outcome.setup.on_cpu:
        warnings.append(summary.CPU_WARNING)
    return warnings


def _limit(outcome: Outcome) -> int | None:
    """Gives the limit on tensors: the one that the trials had, or else the one that dry runs are held to."""
    for record in (outcome.best, *outcome.trials):
        if record and record.cap_bytes:
            return record.cap_bytes
    return fit.room_for_tensors(outcome.setup) if outcome.setup else None


def _figures(outcome: Outcome, best: Best) -> list[Figure]:
    return [
        _speed_up_figure(outcome, best),
        _speed_figure(best, outcome.baseline),
        _memory_figure(best, _limit(outcome)),
    ]


def _speed_up_figure(outcome: Outcome, best: Best) -> Figure:
    baseline = outcome.baseline
    gain = outcome.speed_up
    if gain:
        value = f"{gain.ratio:.2f}x"
        detail = f"95% interval {gain.low:.2f} to {gain.high:.2f}, from alternating runs"
    elif baseline and baseline.knobs == best.knobs:
        value = "none"
        detail = f"the baseline stays: {summary.why_the_baseline_stays(outcome, best)}"
    elif baseline and baseline.status == "ok":
        value = "not confirmed"
        detail = "the run ended before it had timed the two configs again"
    elif baseline and baseline.out_of_memory:
        value = "it trains"
        detail = "the baseline runs out of memory"
    else:
        value = "it trains"
        detail = "the baseline does not train"
    return Figure("Speed-up", value, detail, "measured")


def _speed_figure(best: Best, baseline: Record | None) -> Figure:
    detail = ""
    if best.extrapolated:
        detail = "extrapolated"
    elif baseline and baseline.status == "ok":
        detail = f"the baseline: {baseline.speed:,.0f}"
    return Figure("Tokens a second", f"{best.speed:,.0f}", detail, "measured")


def _memory_figure(best: Best, limit: int | None) -> Figure:
    peak = best.peak_bytes or 0
    if not limit:
        return Figure("Peak memory", format_size(peak), "no limit was set", "measured")
    detail = f"of {format_size(limit)}, in {summary.phase_name(best.peak_phase)}"
    return Figure("Peak memory", format_size(peak), detail, "measured", peak / limit)


def _charts(outcome: Outcome) -> list[Chart]:
    if outcome.best:
        return _charts_of_an_answer(outcome, outcome.best)
    return _charts_without_an_answer(outcome)


def _charts_of_an_answer(outcome: Outcome, best: Best) -> list[Chart]:
    limit = _limit(outcome)
    found = [trial_charts.speed_against_memory(outcome, limit)]
    if outcome.timeline:
        found.append(charts.memory_over_a_step(outcome.timeline, best.phase_peak_bytes, limit, "the answer"))
    elif best.estimate:
        found.append(charts.peaks_by_category({"answer": best.estimate}, None, "By a dry run."))
    elif best.phase_peak_bytes:
        found.append(charts.peaks_by_phase(best.phase_peak_bytes, limit))
    seconds: dict[str, dict[str, float]] = {}
    for name, record in (("baseline", outcome.baseline), ("answer", best)):
        if record and record.phase_seconds:
            seconds[name] = dict(record.phase_seconds.items())
    found.append(charts.time_of_a_step(seconds, "measured"))
    if any(effect.is_clear for effect in outcome.effects):
        found.append(charts.knob_effects(outcome.effects, best.peak_bytes or 0))
    found.append(trial_charts.progress(outcome.trials))
    return found


def _charts_without_an_answer(outcome: Outcome) -> list[Chart]:
    limit = _limit(outcome)
    found = []
    if outcome.timeline:
        found.append(charts.memory_over_a_step(outcome.timeline, {}, limit, "the closest config"))
    estimates = {
        f"trial {record.number}": record.estimate
        for record in outcome.trials
        if record.estimate and record.out_of_memory
    }
    if estimates:
        smallest_first = sorted(estimates.items(), key=lambda item: item[1].peak_bytes)
        closest = dict(smallest_first[:_MAX_CLOSEST_SHOWN])
        found.append(charts.peaks_by_category(closest, limit, "The configs that came closest."))
    return found


def _table(outcome: Outcome, folder: Path) -> Table:
    names = cells.knob_columns([record.knobs for record in outcome.trials])
    log_ends = _log_ends(outcome.trials, folder)
    rows = [
        [
            Cell(str(record.number), record.number, link=_log_link(record)),
            _status_cell(record),
            cells.speed(record.tokens_per_s, is_extrapolated=record.extrapolated),
            _peak_cell(record),
            Cell(f"{record.seconds:.1f}", record.seconds) if record.launched else Cell(""),
            *cells.knobs(record.knobs, names),
            _reason_cell(record, outcome, log_ends.get(record.number)),
        ]
        for record in outcome.trials
    ]
    columns = ["trial", "status", "tokens/s", "peak", "seconds", *names, "reason"]
    caption = "Click a heading to sort, and a trial's number for its log. ~ is predicted, and * is extrapolated."
    return Table("Trials", columns, rows, caption)


def _status_cell(record: Record) -> Cell:
    status = summary.status_name(record.status)
    return Cell(status if record.launched else f"{status}, not run")


def _peak_cell(record: Record) -> Cell:
    if record.estimate and not record.launched:
        return cells.size(record.estimate.peak_bytes, is_predicted=True)
    return cells.size(record.peak_bytes)


def _reason_cell(record: Record, outcome: Outcome, log_end: str | None) -> Cell:
    remarks = []
    if outcome.best and record.number == outcome.best.number:
        remarks.append("the answer")
    elif outcome.baseline and record.number == outcome.baseline.number:
        remarks.append("the baseline")
    if record.reason:
        remarks.append(in_todays_words(record.reason))
    details = describe(record.knobs)
    if log_end:
        details += f"\n\n{log_end}"
    return Cell("; ".join(remarks), more=details)


def _log_link(record: Record) -> str | None:
    if record.log and _LOG_PATH.fullmatch(record.log):
        return record.log
    return f"trials/{record.number:04}/rank0.log" if record.launched else None


def _log_ends(trials: list[Record], folder: Path) -> dict[int, str]:
    """Gives the end of the log, by trial number, for the first trials that name one."""
    logs = [(record.number, record.log) for record in trials if record.log]
    return {number: _end_of(folder / log) for number, log in logs[:_MAX_LOGS] if _LOG_PATH.fullmatch(log)}


def _end_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _MAX_LOG_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
