"""A plan's page. Every figure on it is a prediction."""

from autotune.knobs.registry import describe
from autotune.predict import fit
from autotune.report import predictions
from autotune.report.page import cells, charts, style
from autotune.report.page.render import Cell, Chart, Figure, Page, Table, config_text, placed
from autotune.report.summary import Place, describe_setup
from autotune.spec.prediction import PlanAnswer, Prediction
from autotune.spec.units import format_size

_NUMBERED = "config "  # before a number in the shortlist, wherever there is room for it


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
        warnings=[predictions.NOT_MEASURED],
        figures=_figures(answer, first) if first else [],
        answer=placed(sections, Place.TOP),
        paste=("planned_ds_config.json", config_text(first.ds_config)) if first else None,
        charts=_charts(answer, named),
        table=_table(named),
        details=placed(sections, Place.BELOW),
    )


def _figures(answer: PlanAnswer, first: Prediction) -> list[Figure]:
    figures = []
    if answer.predicted_speed_up:
        figures.append(Figure("Speed-up", f"~{answer.predicted_speed_up:.2f}x", "over the baseline", "predicted"))
    where = f"on {answer.setup.card.name}"
    if answer.baseline and answer.baseline.fits is False:
        where += ", where the baseline does not fit"
    figures.append(Figure("Tokens a second", f"~{first.predicted_tokens_per_s:,.0f}", where, "predicted"))
    figures.append(_memory_figure(first, answer.setup.memory_bytes))
    return figures


def _memory_figure(first: Prediction, limit: int | None) -> Figure:
    peak = f"~{format_size(first.peak_bytes)}"
    if not limit:
        return Figure("Peak memory", peak, "", "predicted")
    needed = first.peak_bytes + first.allowance_bytes
    detail = f"{format_size(needed)} with what is outside the tensors, of {format_size(limit)}"
    return Figure("Peak memory", peak, detail, "predicted", needed / limit)


def _charts(answer: PlanAnswer, named: dict[str, Prediction]) -> list[Chart]:
    limit = fit.room_for_tensors(answer.setup)
    found = []
    if answer.shortlist:
        found.append(_speed_against_memory(named, limit))
    if answer.timeline:
        whose = "the first config" if answer.shortlist else "the closest config"
        found.append(charts.memory_over_a_step(answer.timeline, {}, limit, whose))
    found.append(charts.peaks_by_category(named, limit, "On the fullest device."))
    if answer.shortlist:
        fitting = {name: entry.predicted_seconds for name, entry in named.items() if entry.fits is not False}
        found.append(charts.time_of_a_step(fitting, "predicted"))
    if answer.effects:
        found.append(charts.knob_effects(answer.effects, answer.shortlist[0].peak_bytes))
    return found


def _speed_against_memory(named: dict[str, Prediction], limit: int | None) -> Chart:
    unit, unit_name = style.unit_for(entry.peak_bytes for entry in named.values())
    points = {
        "name": "predicted",
        "mode": "markers+text",
        "x": [entry.peak_bytes / unit for entry in named.values()],
        "y": [0.0 if entry.fits is False else entry.predicted_tokens_per_s for entry in named.values()],
        "text": [label.removeprefix(_NUMBERED) for label in named],
        "textposition": "top center",
        "cliponaxis": False,
        "hovertext": [style.hover(label, entry.knobs) for label, entry in named.items()],
        "hoverinfo": "text",
        "marker": {"symbol": "circle-open", "color": style.PREDICTED, "size": 11},
    }
    shapes = style.limit_line("x", limit, unit, "room for tensors")
    plot = style.plot([points], f"peak memory, {unit_name}", "tokens/s", shapes=shapes, yaxis={"rangemode": "tozero"})
    caption = "Up and to the left is better. What does not fit lies on the floor."
    return Chart("Speed against memory", caption, ["predicted"], plot)


def _table(named: dict[str, Prediction]) -> Table:
    names = cells.knob_columns([entry.knobs for entry in named.values()])
    rows = [
        [
            Cell(label),
            cells.speed(entry.predicted_tokens_per_s, is_predicted=True),
            cells.size(entry.peak_bytes, is_predicted=True),
            *cells.knobs(entry.knobs, names),
            Cell(_should_fit(entry), more=describe(entry.knobs)),
        ]
        for label, entry in named.items()
    ]
    return Table("Configs", ["config", "tokens/s", "peak", *names, "should fit"], rows)


def _should_fit(entry: Prediction) -> str:
    if entry.fits is False:
        return "no"
    return "tightly" if entry.tight else "yes"
