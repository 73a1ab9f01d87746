"""The charts that a run's page and a plan's page share."""

import math
from collections.abc import Mapping, Sequence

from autotune.report.page import style
from autotune.report.page.render import Basis, Chart
from autotune.report.summary import describe_extra_memory, phase_name
from autotune.spec.data import Config, Phase
from autotune.spec.estimate import HOLDER_NAMES, Estimate, Timeline
from autotune.spec.knobs import show_value
from autotune.spec.outcome import Effect

_MOST_EFFECTS = 12


def memory_over_a_step(timeline: Timeline, measured: Mapping[Phase, int], limit: int | None, whose: str) -> Chart:
    totals = list(map(sum, zip(*timeline.held.values(), strict=True)))
    unit, name = style.unit_for(totals)
    positions = list(range(len(timeline.phases)))
    data: list[Config] = [
        {
            "name": label,
            "x": positions,
            "y": [size / unit for size in timeline.held[holder]],
            "stackgroup": "held",
            "mode": "lines",
            "line": style.hatched(position)["line"],
            "fillpattern": style.hatched(position)["pattern"],
            "hovertemplate": f"{label}: %{{y:.3g}} {name}, predicted<extra></extra>",
        }
        for position, (holder, label) in enumerate(HOLDER_NAMES.items())
        if max(timeline.held.get(holder, [0])) > max(totals) / 500
    ]
    spans = {phase: [i for i in positions if timeline.phases[i] == phase] for phase in timeline.phases}
    peaks = [(spans[phase], peak / unit) for phase, peak in measured.items() if phase in spans]
    data.append(
        {
            "name": "measured peak",
            "x": [x for span, _ in peaks for x in (span[0], span[-1], None)],
            "y": [y for _, peak in peaks for y in (peak, peak, None)],
            "mode": "lines",
            "line": {"color": style.MEASURED, "width": 4},
        }
    )
    ticks = {
        "tickvals": [(span[0] + span[-1]) / 2 for span in spans.values()],
        "ticktext": list(map(phase_name, spans)),
    }
    near_limit = limit / unit if limit and limit < 2 * max(totals) else None
    plot = style.plot(data, "", name, xaxis=ticks | {"showgrid": False}, shapes=style.limit_line("y", near_limit))
    bases: list[Basis] = ["predicted", "measured"] if peaks else ["predicted"]
    return Chart("Memory over one step", f"What holds it in {whose}, by a dry run.", bases, plot)


def peaks_by_phase(peaks: Mapping[Phase, int], limit: int | None) -> Chart:
    unit, name = style.unit_for(peaks.values())
    bars = {
        "type": "bar",
        "name": "peak",
        "x": list(map(phase_name, peaks)),
        "y": [peak / unit for peak in peaks.values()],
        "marker": {"color": style.MEASURED},
    }
    near_limit = limit / unit if limit and limit < 2 * max(peaks.values()) else None
    plot = style.plot([bars], "", name, bargap=0.4, shapes=style.limit_line("y", near_limit))
    return Chart(
        "Memory over one step", "The answer's peaks. Only a dry run shows what holds them.", ["measured"], plot
    )


def peaks_by_holder(estimates: Mapping[str, Estimate], limit: int | None, caption: str) -> Chart:
    unit, name = style.unit_for(estimate.peak_bytes for estimate in estimates.values())
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label,
            "y": list(estimates),
            "x": [estimate.made_of.get(holder, 0) / unit for estimate in estimates.values()],
            "marker": style.hatched(position),
        }
        for position, (holder, label) in enumerate(HOLDER_NAMES.items())
        if any(estimate.made_of.get(holder, 0) > estimate.peak_bytes / 500 for estimate in estimates.values())
    ]
    shapes = style.limit_line("x", limit / unit if limit else None, "room for tensors")
    plot = style.plot(data, name, "", barmode="stack", yaxis=_TOP_DOWN, shapes=shapes)
    return Chart("What the peak is made of", caption, ["predicted"], plot)


def time_of_a_step(seconds: Mapping[str, Mapping[str, float]], basis: Basis) -> Chart:
    """`seconds` is by config, and then by part."""
    parts = dict.fromkeys(part for by_part in seconds.values() for part, time in by_part.items() if time)
    shades = [*style.MEASURED_SHADES, style.QUIET]
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part.replace("_", " "),
            "y": list(seconds),
            "x": [by_part.get(part, 0) for by_part in seconds.values()],
            "marker": {"color": shades[position % len(shades)]} if basis == "measured" else style.hatched(position),
        }
        for position, part in enumerate(parts)
    ]
    plot = style.plot(data, "seconds", "", barmode="stack", yaxis=_TOP_DOWN, bargap=0.5)
    return Chart("Where a step's time goes", "For one optimizer step. Shorter is better.", [basis], plot)


def knob_effects(effects: Sequence[Effect], peak_bytes: int) -> Chart:
    labelled = {_effect_label(effect): effect for effect in effects[:_MOST_EFFECTS]}
    bases: list[Basis] = [b for b in ("measured", "predicted") if any(e.basis == b for e in labelled.values())]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": basis,
            "y": [label for label, effect in labelled.items() if effect.basis == basis],
            "x": [math.log2(e.speed_ratio) * e.is_clear for e in labelled.values() if e.basis == basis],
            "hoverinfo": "skip",
            "marker": {"color": style.MEASURED} if basis == "measured" else style.hatched(),
        }
        for basis in bases
    ]
    words = [_effect_beside(label, effect, peak_bytes) for label, effect in labelled.items()]
    x_axis = {"showticklabels": False, "showgrid": False, "rangemode": "tozero"}
    y_axis = _TOP_DOWN | {"categoryarray": list(labelled), "tickfont": {"size": 11}, "dtick": 1, "showgrid": False}
    margin = {"l": 10, "r": 160, "t": 10, "b": 10}
    plot = style.plot(bars, "", "", xaxis=x_axis, yaxis=y_axis, barmode="overlay", annotations=words, margin=margin)
    caption = "Each value of the answer, against another. To the right is faster."
    return Chart("Which knob matters", caption, bases, plot, rows=len(labelled))


def _effect_label(effect: Effect) -> str:
    against = show_value(effect.against) + " (does not fit)" * (not effect.other_fits)
    return f"{effect.knob}={show_value(effect.value)} <br>against {against} "


def _effect_beside(label: str, effect: Effect, peak_bytes: int) -> Config:
    speed = f"{effect.speed_ratio:.2f}x the speed" if effect.is_clear else "no clear effect on speed"
    font = {"color": style.MEASURED} if effect.basis == "measured" else {"color": style.PREDICTED, "style": "italic"}
    place = {"xref": "paper", "x": 1, "xanchor": "left", "y": label, "align": "left", "showarrow": False}
    return place | {"text": f"{speed}<br>{describe_extra_memory(effect, peak_bytes)}", "font": font | {"size": 11}}


_TOP_DOWN: Config = {"autorange": "reversed", "type": "category"}
