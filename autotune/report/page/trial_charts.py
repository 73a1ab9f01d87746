"""The charts of a run's trials."""

import itertools

from autotune.report.page import style
from autotune.report.page.render import Basis, Chart
from autotune.report.summary import describe_record, status_name
from autotune.spec.data import Config
from autotune.spec.outcome import Outcome
from autotune.spec.record import Record
from autotune.spec.units import counted

# These two keep the trials that ran from being squeezed to one side of the chart.
_MAX_LIMIT_OVER_PEAK = 3  # a limit further out is drawn only if it ruled something out
_MAX_PEAK_OVER_LIMIT = 1.6  # candidates that were ruled out by more are counted, and not drawn
_MAX_TRIALS_WITH_A_TICK_EACH = 11  # for so few, Plotly might put ticks between whole numbers


def speed_against_memory(outcome: Outcome, limit: int | None) -> Chart:
    """Charts every trial by its peak and its speed, with the front, the baseline and the answer."""
    trials = outcome.trials
    trained = [record for record in trials if record.trained]
    failed = [record for record in trials if _has_failed(record) and _peak(record)]
    ruled_out = [record for record in trials if not record.launched and record.out_of_memory and record.estimate]
    right_edge: float = max((_peak(record) for record in trained + failed), default=0)
    shown_limit = None
    if limit and (ruled_out or limit < _MAX_LIMIT_OVER_PEAK * right_edge):
        shown_limit = limit
        right_edge = max(right_edge, _MAX_PEAK_OVER_LIMIT * limit)
    near = [record for record in ruled_out if _peak(record) <= right_edge]
    unit, unit_name = style.unit_for([right_edge])

    def points(label: str, records: list[Record], **marker: object) -> Config:
        return _points(label, records, [_peak(record) / unit for record in records], marker)

    by_number = {record.number: record for record in trials}
    front = points("Pareto front", [by_number[number] for number in outcome.front])
    data = [
        front | {"mode": "lines", "line": {"color": style.MEASURED, "width": 1, "shape": "hv"}, "hoverinfo": "skip"},
        points("trained", [record for record in trained if record.status == "ok"], color=style.MEASURED, opacity=0.7),
        points("stopped as slow", [record for record in trained if record.status == "slow"], color=style.QUIET),
        points("failed", failed, color=style.FAILED, symbol="x"),
        points("ruled out (predicted)", near, color=style.PREDICTED, symbol="circle-open"),
    ]
    marked = (("baseline", outcome.baseline, style.INK, "diamond"), ("answer", outcome.best, style.ANSWER, "star"))
    for label, record, colour, symbol in marked:
        if record and record.peak_bytes:
            trial = by_number[record.number]
            data.append(points(label, [trial], color=colour, symbol=symbol, size=15, line={"width": 1}))
    caption = "Single trials. Up and left is better. A config that did not train is drawn at speed 0."
    not_drawn = len(ruled_out) - len(near)
    if not_drawn:
        caption += f" Not drawn: {counted(not_drawn, 'config')} far over the limit."
    shapes = style.limit_line("x", shown_limit, unit)
    plot = style.plot(data, f"peak memory, {unit_name}", "tokens/s", shapes=shapes, yaxis={"rangemode": "tozero"})
    bases: list[Basis] = ["measured", "predicted"] if near else ["measured"]
    return Chart("Speed against memory", caption, bases, plot)


def progress(trials: list[Record]) -> Chart:
    """Charts the speed of each trial in turn, and the best so far."""
    launched = [record for record in trials if record.launched and record.finished]
    places = {record.number: place for place, record in enumerate(launched, 1)}
    best_speeds = list(itertools.accumulate((_speed(record) for record in launched), max))

    def points(label: str, records: list[Record], **marker: object) -> Config:
        return _points(label, records, [places[record.number] for record in records], marker)

    best = {"name": "best so far", "x": list(places.values()), "y": best_speeds}
    data = [
        best | {"mode": "lines", "line": {"color": style.INK, "shape": "hv"}, "hoverinfo": "skip"},
        points("trained", [record for record in launched if _speed(record)], color=style.MEASURED, opacity=0.7),
        points("failed", [record for record in launched if not _speed(record)], color=style.FAILED, symbol="x"),
    ]
    x_axis = {"dtick": 1} if len(launched) <= _MAX_TRIALS_WITH_A_TICK_EACH else {}
    plot = style.plot(data, "trials launched", "tokens/s", xaxis=x_axis, yaxis={"rangemode": "tozero"})
    caption = "Single trials are noisy: the figures at the top are from repeated runs."
    return Chart("Progress over the search", caption, ["measured"], plot)


def _points(label: str, records: list[Record], x: list[float], marker: Config) -> Config:
    return {
        "name": label,
        "mode": "markers",
        "x": x,
        "y": [_speed(record) for record in records],
        "text": [_hover(record) for record in records],
        "hoverinfo": "text",
        "marker": {"size": 9} | marker,
    }


def _hover(record: Record) -> str:
    return style.hover(f"trial {record.number}: {status_name(record.status)}", record.knobs, describe_record(record))


def _has_failed(record: Record) -> bool:
    return record.launched and record.finished and not record.trained


def _speed(record: Record) -> float:
    return record.speed if record.trained else 0


def _peak(record: Record) -> int:
    """Gives the measured peak, or else the predicted one."""
    if record.peak_bytes:
        return record.peak_bytes
    return record.estimate.peak_bytes if record.estimate else 0
