"""A plan's page. Every figure on it is a prediction."""

from autotune.knobs.registry import describe
from autotune.predict import fit
from autotune.report import comparison, predictions, ranges
from autotune.report.page import cells, charts, style
from autotune.report.page.config_box import config_box
from autotune.report.page.render import Cell, Chart, Figure, Page, Table, placed
from autotune.report.summary import Place, describe_setup
from autotune.spec.data import Config
from autotune.spec.prediction import PlanAnswer, Prediction
from autotune.spec.setup import Setup
from autotune.spec.units import format_count, format_rounded, format_size

_NUMBERED = "config "  # before a number in the shortlist, wherever there is room for it
_MAX_LIMIT_OVER_PEAK = 10  # a limit further out would squeeze the configs into a corner, so it is not drawn


def plan_page(answer: PlanAnswer) -> Page:
    """Lays out a plan's answer."""
    first = answer.shortlist[0] if answer.shortlist else None
    sections = predictions.plan_sections(answer)
    named = {f"{_NUMBERED}{number}": entry for number, entry in enumerate(answer.shortlist, 1)}
    if answer.closest:
        named["closest"] = answer.closest
    if answer.baseline:
        named["baseline"] = answer.baseline
    return Page(
        headline=predictions.plan_headline(answer),
        job=describe_setup(answer.setup),
        modelled=placed(sections, Place.FIRST),
        warnings=[predictions.NOT_MEASURED],
        next_steps=placed(sections, Place.NEXT_STEPS),
        first_table=_comparison(answer) if answer.comparison else None,
        figures=_figures(answer, first) if first else [],
        answer=placed(sections, Place.TOP),
        config=config_box("planned_ds_config.json", first.ds_config) if first else None,
        charts=_charts(answer, named),
        table=_table(named, answer.setup),
        details=placed(sections, Place.BELOW),
    )


def _figures(answer: PlanAnswer, first: Prediction) -> list[Figure]:
    figures = []
    if answer.predicted_speed_up:
        figures.append(Figure("Speed-up", f"~{answer.predicted_speed_up:.2f}x", "over the baseline", "predicted"))
    where = f"on {answer.setup.card.name}"
    if answer.baseline and answer.baseline.fits is False:
        where += ", where the baseline does not fit"
    detail = _with_ends(ranges.speed_range(first), where)
    figures.append(Figure("Tokens a second", f"~{ranges.likely_speed(first)}", detail, "predicted"))
    figures.append(_memory_figure(first, answer.setup.memory_bytes))
    return figures + _time_and_cost(answer, first)


def _time_and_cost(answer: PlanAnswer, first: Prediction) -> list[Figure]:
    def figure(title: str, value: float, detail: str) -> Figure:
        return Figure(
            title, f"~{format_rounded(value)}", _with_ends(ranges.range_of(value, first), detail), "predicted"
        )

    figures = []
    if answer.tokens and first.hours:
        figures.append(figure("Hours", first.hours, f"for {format_count(answer.tokens)} tokens"))
    if answer.price and (cost := first.cost or first.cost_per_billion_tokens):
        title = "Cost" if first.cost else "Cost of a billion tokens"
        figures.append(figure(title, cost, f"at {ranges.describe_price(answer.price)}"))
    return figures


def _with_ends(ends: tuple[float, float] | None, detail: str) -> str:
    return f"{ranges.from_to(ends)} {detail}" if ends else detail


def _memory_figure(first: Prediction, limit: int | None) -> Figure:
    peak = f"~{format_size(first.peak_bytes)}"
    if not limit:
        return Figure("Peak memory", peak, "", "predicted")
    needed = first.peak_bytes + first.allowance_bytes
    if first.least_memory_bytes:
        detail = f"of {format_size(limit)}; the tensors' peak is {format_size(first.peak_bytes)}"
        return Figure("Memory needed", f"~{format_size(needed)}", detail, "predicted", needed / limit)
    detail = f"{format_size(needed)} with overheads, of {format_size(limit)}"
    return Figure("Peak memory", peak, detail, "predicted", needed / limit)


def _charts(answer: PlanAnswer, named: dict[str, Prediction]) -> list[Chart]:
    limit = fit.room_for_tensors(answer.setup)
    if limit and limit > _MAX_LIMIT_OVER_PEAK * max(entry.peak_bytes for entry in named.values()):
        limit = None
    found = []
    if answer.shortlist:
        found.append(_speed_against_memory(named, limit))
    if answer.timeline:
        whose = "the first config" if answer.shortlist else "the closest config"
        found.append(charts.memory_over_a_step(answer.timeline, {}, limit, whose))
    found.append(charts.peaks_by_category(named, limit, f"On the fullest {answer.setup.device_word}."))
    if answer.shortlist:
        fitting = {name: entry.predicted_seconds for name, entry in named.items() if entry.fits is not False}
        found.append(charts.time_of_a_step(fitting, "predicted"))
    if any(effect.is_clear for effect in answer.effects):
        found.append(charts.knob_effects(answer.effects, answer.shortlist[0].peak_bytes))
    return found


def _speed_against_memory(named: dict[str, Prediction], limit: int | None) -> Chart:
    unit, unit_name = style.unit_for(entry.peak_bytes for entry in named.values())
    points = {
        "name": "predicted",
        "mode": "markers+text",
        "x": [entry.peak_bytes / unit for entry in named.values()],
        "y": [0.0 if entry.fits is False else entry.predicted_tokens_per_s for entry in named.values()],
        "error_y": _error_bars(list(named.values())),
        "text": [label.removeprefix(_NUMBERED) for label in named],
        "textposition": "top center",
        "cliponaxis": False,
        "hovertext": [style.hover(label, entry.knobs) for label, entry in named.items()],
        "hoverinfo": "text",
        "marker": {"symbol": "circle-open", "color": style.PREDICTED, "size": 11},
    }
    shapes = style.limit_line("x", limit, unit, "limit for tensors")
    plot = style.plot([points], f"peak memory, {unit_name}", "tokens/s", shapes=shapes, yaxis={"rangemode": "tozero"})
    caption = "Up and to the left is better. A config that does not fit is drawn at speed 0."
    return Chart("Speed against memory", caption, ["predicted"], plot)


def _error_bars(entries: list[Prediction]) -> Config:
    below, above = [], []
    for entry in entries:
        speed = entry.predicted_tokens_per_s
        ends = None if entry.fits is False else ranges.speed_range(entry)
        slowest, fastest = ends or (speed, speed)
        below.append(speed - slowest)
        above.append(fastest - speed)
    return {"array": above, "arrayminus": below, "color": style.QUIET, "thickness": 1, "visible": any(above)}


def _comparison(answer: PlanAnswer) -> Table:
    entries = comparison.table_rows(answer)
    rows = []
    for gpu, by_column in zip(answer.comparison, entries, strict=True):
        _, *figures = (Cell(*entry) for entry in by_column.values())
        rows.append([Cell(gpu.label, link=f"{gpu.folder}/report.html" if gpu.folder else None), *figures])
    return Table(comparison.table_title(answer), list(entries[0]), rows, "Each name leads to that GPU's own plan.")


def _table(named: dict[str, Prediction], setup: Setup) -> Table:
    names = cells.knob_columns([entry.knobs for entry in named.values()])
    priced = _priced_columns(next(iter(named.values())))
    rows = [
        [
            Cell(label),
            Cell(ranges.speed(entry, unit=""), entry.predicted_tokens_per_s, is_predicted=True),
            *(_ranged(getattr(entry, field), entry) for field in priced.values()),
            cells.size(entry.peak_bytes, is_predicted=True),
            *cells.knobs(entry.knobs, names),
            Cell(comparison.should_fit(entry, setup), more=describe(entry.knobs)),
        ]
        for label, entry in named.items()
    ]
    return Table("Configs", ["config", "tokens/s", *priced, "peak", *names, "should fit"], rows)


def _priced_columns(entry: Prediction) -> dict[str, str]:
    """Gives the fields for hours and cost that were asked for, by their columns."""
    cost = {"cost": "cost"} if entry.cost else {"cost of 1B tokens": "cost_per_billion_tokens"}
    return {column: field for column, field in ({"hours": "hours"} | cost).items() if getattr(entry, field)}


def _ranged(value: float | None, entry: Prediction) -> Cell:
    if not value or entry.fits is False:
        return Cell("")
    return Cell(ranges.with_range(value, entry), value, is_predicted=True)
