"""A run's page."""

import os
import re
from dataclasses import replace
from pathlib import Path

from autotune.report import summary
from autotune.report.page import cells, charts, trial_charts
from autotune.report.page.render import Cell, Chart, Figure, Page, Table, config_text, render_page
from autotune.report.table import as_csv, trial_table
from autotune.spec import fit
from autotune.spec.knobs import describe
from autotune.spec.outcome import Best, Outcome
from autotune.spec.record import Record
from autotune.spec.units import format_size
from autotune.store.atomic import write_text

_AT_THE_TOP = ("Changed", "Set outside the config", "The closest", "What would fit (predicted)", "Last trial")
_SHOWN_OTHERWISE = ("Job", "Speed against memory")
_MOST_LOGS, _END_OF_A_LOG = 100, 3000  # bytes
_CLOSEST_SHOWN = 6


def save_run_reports(folder: Path, outcome: Outcome) -> None:
    write_text(folder / "trials.csv", as_csv(trial_table(outcome.trials)))
    page = replace(top_of_run(outcome), charts=_charts(outcome), table=_table(outcome, folder))
    write_text(folder / "report.html", render_page(page))


def top_of_run(outcome: Outcome) -> Page:
    best, setup = outcome.best, outcome.setup
    sections = [section for section in summary.sections(outcome) if section.title not in _SHOWN_OTHERWISE]
    return Page(
        headline=summary.headline(outcome),
        job=summary.describe_setup(setup) if setup else outcome.reason,
        warnings=[outcome.reason] * bool(setup and outcome.status == "failed")
        + [summary.CPU_WARNING] * bool(setup and setup.on_cpu),
        figures=_figures(outcome, best) if best else [],
        answer=[section for section in sections if section.title in _AT_THE_TOP],
        paste=("ds_config.json", config_text(best.ds_config)) if best else None,
        details=[section for section in sections if section.title not in _AT_THE_TOP],
    )


def _limit(outcome: Outcome) -> int | None:
    """On tensors."""
    caps = [record.cap_bytes for record in (outcome.best, *outcome.trials) if record and record.cap_bytes]
    return caps[0] if caps else fit.room_for_tensors(outcome.setup) if outcome.setup else None


def _figures(outcome: Outcome, best: Best) -> list[Figure]:
    baseline, gain, peak, limit = outcome.baseline, outcome.speed_up, best.peak_bytes or 0, _limit(outcome)
    if gain:
        value, detail = (
            f"{gain.ratio:.2f}x",
            f"95% interval {gain.low:.2f} to {gain.high:.2f}, from {gain.rounds} rounds",
        )
    elif baseline and baseline.knobs == best.knobs:
        value, detail = "none", "nothing clearly beat the baseline"
    elif baseline and baseline.status == "ok":
        value, detail = "not confirmed", "the run ended before the two had run in turns"
    else:
        value, detail = (
            "it trains",
            "the baseline " + ("runs out of memory" if baseline and baseline.out_of_memory else "does not"),
        )
    before = f"the baseline: {baseline.tokens_per_s:,.0f}" if baseline and baseline.status == "ok" else ""
    room = f"of {format_size(limit)}, in {summary.phase_name(best.peak_phase)}" if limit else "no limit was set"
    return [
        Figure("Speed-up", value, detail, "measured"),
        Figure(
            "Tokens a second", f"{best.tokens_per_s:,.0f}", "extrapolated" if best.extrapolated else before, "measured"
        ),
        Figure("Peak memory", format_size(peak), room, "measured", peak / limit if limit else None),
    ]


def _charts(outcome: Outcome) -> list[Chart]:
    best, limit, found = outcome.best, _limit(outcome), []
    if best:
        found.append(trial_charts.speed_against_memory(outcome, limit))
    estimates = {f"trial {r.number}": r.estimate for r in outcome.trials if r.estimate and r.out_of_memory}
    if outcome.timeline:
        measured, whose = (best.phase_peak_bytes, "the answer") if best else ({}, "the closest config")
        found.append(charts.memory_over_a_step(outcome.timeline, measured, limit, whose))
    elif best and best.estimate:
        found.append(charts.peaks_by_holder({"answer": best.estimate}, None, "By a dry run."))
    elif best and best.phase_peak_bytes:
        found.append(charts.peaks_by_phase(best.phase_peak_bytes, limit))
    if not best and estimates:
        smallest = sorted(estimates.items(), key=lambda item: item[1].peak_bytes)[:_CLOSEST_SHOWN]
        found.append(charts.peaks_by_holder(dict(smallest), limit, "The configs that came closest."))
    if best:
        timed = {name: r for name, r in (("baseline", outcome.baseline), ("answer", best)) if r and r.phase_seconds}
        found.append(
            charts.time_of_a_step({name: dict(r.phase_seconds.items()) for name, r in timed.items()}, "measured")
        )
        found += [charts.knob_effects(outcome.effects, best.peak_bytes or 0)] if outcome.effects else []
        found.append(trial_charts.progress(outcome.trials))
    return found


def _table(outcome: Outcome, folder: Path) -> Table:
    names = cells.telling_knobs(record.knobs for record in outcome.trials)
    with_logs = {record.number for record in [record for record in outcome.trials if record.log][:_MOST_LOGS]}
    roles = {r.number: role for role, r in (("the baseline", outcome.baseline), ("the answer", outcome.best)) if r}

    def row(record: Record) -> list[Cell]:
        log = record.log if re.fullmatch(r"trials/\d+/rank\d+\.log", record.log or "") else None
        end = _end_of(folder / log) if log and record.number in with_logs else ""
        estimate = record.estimate if not record.launched else None
        return [
            Cell(
                str(record.number),
                record.number,
                link=log or (f"trials/{record.number:04}/rank0.log" * record.launched),
            ),
            Cell(record.status if record.launched else f"{record.status}, not launched"),
            cells.speed(record.tokens_per_s, is_extrapolated=record.extrapolated),
            cells.size(estimate.peak_bytes, is_predicted=True) if estimate else cells.size(record.peak_bytes),
            Cell(f"{record.seconds:.1f}", record.seconds) if record.launched else Cell(""),
            *cells.knobs(record.knobs, names),
            Cell(
                "; ".join(filter(None, (roles.get(record.number), record.reason))),
                more="\n\n".join(filter(None, (describe(record.knobs), end))),
            ),
        ]

    columns = ["trial", "status", "tokens/s", "peak", "seconds", *names, "reason"]
    caption = "Click a heading to sort, and a number for its log. ~ is predicted, and * is extrapolated."
    return Table("Trials", columns, list(map(row, outcome.trials)), caption)


def _end_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _END_OF_A_LOG))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
