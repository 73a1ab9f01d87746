"""The charts that a run's page and a plan's page share."""

import math
from collections.abc import Mapping, Sequence

from autotune.knobs.registry import show_value
from autotune.report.effects import describe_extra_memory, describe_speed_ratio
from autotune.report.page import style
from autotune.report.page.render import Basis, Chart
from autotune.report.summary import part_name, phase_name
from autotune.spec.data import Config, Phase
from autotune.spec.estimate import CATEGORY_NAMES, Estimate, Timeline
from autotune.spec.outcome import Effect

_MAX_EFFECTS = 12  # each takes two lines of the chart, and the text below it lists them all
_MIN_SHARE_SHOWN = 1 / 500  # of the peak; a smaller category could not be seen, and would only lengthen the legend
_MAX_LIMIT_OVER_PEAK = 2  # a limit further above the peak would flatten the chart, so it is not drawn
_TOP_DOWN: Config = {"autorange": "reversed", "type": "category"}


def memory_over_a_step(timeline: Timeline, measured: Mapping[Phase, int], limit: int | None, whose: str) -> Chart:
    """Charts each category of memory through a dry run's step, under the measured peak of each phase."""
    peak = max(sum(sizes) for sizes in zip(*timeline.held.values(), strict=True))
    unit, unit_name = style.unit_for([peak])
    data: list[Config] = [
        {
            "name": label,
            "x": list(range(len(timeline.phases))),
            "y": [size / unit for size in timeline.held[category]],
            "stackgroup": "held",
            "mode": "lines",
            "line": style.hatched(position)["line"],
            "fillpattern": style.hatched(position)["pattern"],
            "hovertemplate": f"{label}: %{{y:,.3r}} {unit_name}, predicted<extra></extra>",
        }
        for position, (category, label) in enumerate(CATEGORY_NAMES.items())
        if max(timeline.held.get(category, [0])) > _MIN_SHARE_SHOWN * peak
    ]
    spans = _phase_spans(timeline)
    peaks = {phase: size / unit for phase, size in measured.items() if phase in spans}
    data.append(_measured_peaks(peaks, spans))
    x_axis = {
        "tickvals": [(first + last) / 2 for first, last in spans.values()],
        "ticktext": [phase_name(phase) for phase in spans],
        "showgrid": False,
    }
    plot = style.plot(data, "", unit_name, xaxis=x_axis, shapes=_limit_if_near(limit, peak, unit))
    bases: list[Basis] = ["predicted", "measured"] if peaks else ["predicted"]
    return Chart("Memory over one step", f"What fills the memory in {whose}, by a dry run.", bases, plot)


def _phase_spans(timeline: Timeline) -> dict[Phase, tuple[int, int]]:
    """Gives each phase's first and last position in the timeline."""
    spans = {}
    for position, phase in enumerate(timeline.phases):
        spans[phase] = (timeline.phases.index(phase), position)
    return spans


def _measured_peaks(peaks: Mapping[Phase, float], spans: Mapping[Phase, tuple[int, int]]) -> Config:
    """Gives a level line over each phase. A None lifts Plotly's pen between two of them."""
    x: list[int | None] = []
    y: list[float | None] = []
    for phase, peak in peaks.items():
        x += [*spans[phase], None]
        y += [peak, peak, None]
    return {"name": "measured peak", "x": x, "y": y, "mode": "lines", "line": {"color": style.MEASURED, "width": 4}}


def _limit_if_near(limit: int | None, peak: int, unit: int) -> list[Config]:
    if limit and limit < _MAX_LIMIT_OVER_PEAK * peak:
        return style.limit_line("y", limit, unit)
    return []


def peaks_by_phase(peaks: Mapping[Phase, int], limit: int | None) -> Chart:
    """Charts the measured peak of each phase, for an answer that has no dry run."""
    unit, unit_name = style.unit_for(peaks.values())
    bars = {
        "type": "bar",
        "name": "peak",
        "x": [phase_name(phase) for phase in peaks],
        "y": [peak / unit for peak in peaks.values()],
        "marker": {"color": style.MEASURED},
    }
    plot = style.plot([bars], "", unit_name, bargap=0.4, shapes=_limit_if_near(limit, max(peaks.values()), unit))
    caption = "The answer's peaks. Only a dry run shows what they are made of."
    return Chart("Memory over one step", caption, ["measured"], plot)


def peaks_by_category(estimates: Mapping[str, Estimate], limit: int | None, caption: str) -> Chart:
    """Charts what each of the named estimates' peaks is made of."""
    unit, unit_name = style.unit_for(estimate.peak_bytes for estimate in estimates.values())
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label,
            "y": list(estimates),
            "x": [estimate.made_of.get(category, 0) / unit for estimate in estimates.values()],
            "marker": style.hatched(position),
        }
        for position, (category, label) in enumerate(CATEGORY_NAMES.items())
        if any(_is_shown(category, estimate) for estimate in estimates.values())
    ]
    shapes = style.limit_line("x", limit, unit, "limit for tensors")
    plot = style.plot(data, unit_name, "", barmode="stack", yaxis=_TOP_DOWN, shapes=shapes)
    return Chart("What the peak is made of", caption, ["predicted"], plot)


def _is_shown(category: str, estimate: Estimate) -> bool:
    return estimate.made_of.get(category, 0) > _MIN_SHARE_SHOWN * estimate.peak_bytes


def time_of_a_step(seconds: Mapping[str, Mapping[str, float]], basis: Basis) -> Chart:
    """Charts where each config's step spends its time. `seconds` is by config, and then by part."""
    parts: list[str] = []
    for by_part in seconds.values():
        parts += [part for part, time in by_part.items() if time and part not in parts]
    shades = [*style.MEASURED_SHADES, style.QUIET]
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part_name(part),
            "y": list(seconds),
            "x": [by_part.get(part, 0) for by_part in seconds.values()],
            "marker": {"color": shades[position % len(shades)]} if basis == "measured" else style.hatched(position),
        }
        for position, part in enumerate(parts)
    ]
    plot = style.plot(data, "seconds", "", barmode="stack", yaxis=_TOP_DOWN, bargap=0.5)
    return Chart("Where a step's time goes", "For one optimizer step. Shorter is better.", [basis], plot)


def knob_effects(effects: Sequence[Effect], peak_bytes: int) -> Chart:
    """Charts what each of the answer's values gains against another. At least one of the effects must be clear."""
    clear = [effect for effect in effects if effect.is_clear]
    labelled = {_effect_label(effect): effect for effect in clear[:_MAX_EFFECTS]}
    bases: list[Basis] = sorted({effect.basis for effect in labelled.values()})
    bars = [_effect_bars(labelled, basis) for basis in bases]
    words = [_effect_beside(label, effect, peak_bytes) for label, effect in labelled.items()]
    x_axis = {"showticklabels": False, "showgrid": False, "rangemode": "tozero"}
    y_axis = _TOP_DOWN | {"categoryarray": list(labelled), "tickfont": {"size": 11}, "dtick": 1, "showgrid": False}
    margin = {"l": 10, "r": 160, "t": 10, "b": 10}
    plot = style.plot(bars, "", "", xaxis=x_axis, yaxis=y_axis, barmode="overlay", annotations=words, margin=margin)
    caption = "Each value of the answer that clearly changes the speed, against another. To the right is faster."
    return Chart("Which knob matters", caption, bases, plot, rows=len(labelled))


def _effect_bars(labelled: Mapping[str, Effect], basis: Basis) -> Config:
    effects = {label: effect for label, effect in labelled.items() if effect.basis == basis}
    return {
        "type": "bar",
        "orientation": "h",
        "name": basis,
        "y": list(effects),
        "x": [math.log2(effect.speed_ratio) for effect in effects.values()],
        "hoverinfo": "skip",
        "marker": {"color": style.MEASURED} if basis == "measured" else style.hatched(),
    }


def _effect_label(effect: Effect) -> str:
    against = show_value(effect.against)
    if not effect.other_fits:
        against += " (does not fit)"
    return f"{effect.knob}={show_value(effect.value)} <br>against {against} "


def _effect_beside(label: str, effect: Effect, peak_bytes: int) -> Config:
    """Gives the words that stand to the right of an effect's bar."""
    text = f"{describe_speed_ratio(effect)}<br>{describe_extra_memory(effect, peak_bytes)}"
    font = {"color": style.MEASURED} if effect.basis == "measured" else {"color": style.PREDICTED, "style": "italic"}
    place = {"xref": "paper", "x": 1, "xanchor": "left", "y": label, "align": "left", "showarrow": False}
    return place | {"text": text, "font": font | {"size": 11}}
