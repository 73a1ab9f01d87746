"""A plan's page. Every figure on it is a prediction."""

from autotune.report import predictions
from autotune.report.page import cells, charts, style
from autotune.report.page.render import Cell, Chart, Figure, Page, Table, config_text
from autotune.report.summary import describe_setup
from autotune.spec import fit
from autotune.spec.knobs import describe
from autotune.spec.prediction import PlanAnswer, Prediction
from autotune.spec.units import format_size

_AT_THE_TOP = ("Changed", "Set outside", "The closest", "To make it fit")
_BELOW = ("Which knob", "Notes")


def plan_page(answer: PlanAnswer) -> Page:
    first, sections = next(iter(answer.shortlist), None), predictions.plan_sections(answer)
    named = {f"config {place}": entry for place, entry in enumerate(answer.shortlist, 1)}
    named |= {name: entry for name, entry in (("closest", answer.closest), ("baseline", answer.baseline)) if entry}
    return Page(
        headline=predictions.plan_headline(answer),
        job=describe_setup(answer.setup),
        warnings=[predictions.NOT_MEASURED],
        figures=_figures(answer, first) if first else [],
        answer=[section for section in sections if section.title.startswith(_AT_THE_TOP)],
        paste=("planned_ds_config.json", config_text(first.ds_config)) if first else None,
        charts=_charts(answer, named),
        table=_table(named),
        details=[section for section in sections if section.title.startswith(_BELOW)],
    )


def _figures(answer: PlanAnswer, first: Prediction) -> list[Figure]:
    limit, needed = answer.setup.memory_bytes, first.peak_bytes + first.allowance_bytes
    room = f"{format_size(needed)} with what is outside the tensors, of {format_size(limit)}" if limit else ""
    where = f"on {answer.setup.card.name}"
    if answer.baseline and answer.baseline.fits is False:
        where += ", where the baseline does not fit"
    figures = [
        Figure("Tokens a second", f"~{first.predicted_tokens_per_s:,.0f}", where, "predicted"),
        Figure(
            "Peak memory", f"~{format_size(first.peak_bytes)}", room, "predicted", needed / limit if limit else None
        ),
    ]
    if answer.predicted_speed_up:
        return [Figure("Speed-up", f"~{answer.predicted_speed_up:.2f}x", "over the baseline", "predicted"), *figures]
    return figures


def _charts(answer: PlanAnswer, named: dict[str, Prediction]) -> list[Chart]:
    limit = fit.room_for_tensors(answer.setup)
    found = [_speed_against_memory(named, limit)] * bool(answer.shortlist)
    if answer.timeline:
        whose = "the first config" if answer.shortlist else "the closest config"
        found.append(charts.memory_over_a_step(answer.timeline, {}, limit, whose))
    found.append(charts.peaks_by_holder(named, limit, "On the fullest device."))
    if answer.shortlist:
        fitting = {name: entry.predicted_seconds for name, entry in named.items() if entry.fits is not False}
        found.append(charts.time_of_a_step(fitting, "predicted"))
    return found + ([charts.knob_effects(answer.effects, answer.shortlist[0].peak_bytes)] if answer.effects else [])


def _speed_against_memory(named: dict[str, Prediction], limit: int | None) -> Chart:
    unit, name = style.unit_for(entry.peak_bytes for entry in named.values())
    points = {
        "name": "predicted",
        "mode": "markers+text",
        "x": [entry.peak_bytes / unit for entry in named.values()],
        "y": [entry.predicted_tokens_per_s * (entry.fits is not False) for entry in named.values()],
        "text": [label.removeprefix("config ") for label in named],
        "textposition": "top center",
        "cliponaxis": False,
        "hovertext": [style.hover(label, entry.knobs) for label, entry in named.items()],
        "hoverinfo": "text",
        "marker": {"symbol": "circle-open", "color": style.PREDICTED, "size": 11},
    }
    shapes = style.limit_line("x", limit / unit if limit else None, "room for tensors")
    plot = style.plot([points], f"peak memory, {name}", "tokens/s", shapes=shapes, yaxis={"rangemode": "tozero"})
    caption = "Up and to the left is better. What does not fit lies on the floor."
    return Chart("Speed against memory", caption, ["predicted"], plot)


def _table(named: dict[str, Prediction]) -> Table:
    names = cells.telling_knobs(entry.knobs for entry in named.values())
    rows = [
        [
            Cell(label),
            cells.speed(entry.predicted_tokens_per_s, is_predicted=True),
            cells.size(entry.peak_bytes, is_predicted=True),
            *cells.knobs(entry.knobs, names),
            Cell("no" if entry.fits is False else "tightly" if entry.tight else "yes", more=describe(entry.knobs)),
        ]
        for label, entry in named.items()
    ]
    return Table("Configs", ["config", "tokens/s", "peak", *names, "should fit"], rows)
