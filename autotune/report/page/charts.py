"""The charts that a run's page and a plan's page share."""

import math
from collections.abc import Mapping, Sequence

from autotune.report.page import style
from autotune.report.page.render import Basis, Chart
from autotune.report.summary import phase_name
from autotune.spec.data import Config, Phase
from autotune.spec.estimate import HOLDER_NAMES, Estimate, Timeline
from autotune.spec.knobs import show_value
from autotune.spec.outcome import Effect
from autotune.spec.units import format_size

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


def knob_effects(effects: Sequence[Effect]) -> Chart:
    effects = effects[:_MOST_EFFECTS]
    labels = [f"{e.knob} {show_value(e.value)}<br>against {show_value(e.against)}" for e in effects]
    bases: list[Basis] = [basis for basis in ("measured", "predicted") if any(e.basis == basis for e in effects)]
    data: list[Config] = []
    for basis in bases:
        own = [(label, effect) for label, effect in zip(labels, effects, strict=True) if effect.basis == basis]
        data.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": basis,
                "y": [label for label, _ in own],
                "x": [math.log2(effect.speed_ratio) * effect.is_clear for _, effect in own],
                "text": [_effect_text(effect) for _, effect in own],
                "textposition": "outside",
                "textfont": {"color": style.MEASURED}
                if basis == "measured"
                else {"color": style.PREDICTED, "style": "italic"},
                "constraintext": "none",
                "cliponaxis": False,
                "hoverinfo": "skip",
                "marker": {"color": style.MEASURED} if basis == "measured" else style.hatched(),
            }
        )
    gains = [x for trace in data for x in trace["x"]]
    reach = max(0.2, *map(abs, gains))
    # The labels need room beside the bars.
    x_axis = {
        "range": [min(gains) - 1.6 * reach if min(gains) < 0 else 0, max(0, *gains) + 1.6 * reach],
        "visible": False,
    }
    y_axis = _TOP_DOWN | {"categoryorder": "array", "categoryarray": labels, "tickfont": {"size": 11}, "dtick": 1}
    caption = "What each value of the answer does to speed and memory, against another value."
    return Chart(
        "Which knob matters", caption, bases, style.plot(data, "", "", xaxis=x_axis, yaxis=y_axis, barmode="overlay")
    )


def _effect_text(effect: Effect) -> str:
    speed = f"{effect.speed_ratio:.2f}x" if effect.is_clear else "no clear effect"
    memory = f"{'+' if effect.extra_bytes >= 0 else '-'}{format_size(abs(effect.extra_bytes))}"
    return f"{speed}, {memory}" + "<br>the other does not fit" * (not effect.other_fits)


_TOP_DOWN: Config = {"autorange": "reversed", "type": "category"}
