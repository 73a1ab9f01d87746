"""The charts of a run's trials."""

import itertools

from autotune.report.page import style
from autotune.report.page.render import Basis, Chart
from autotune.report.summary import describe_record
from autotune.spec.data import Config
from autotune.spec.outcome import Outcome
from autotune.spec.record import Record

_FURTHEST_BEYOND_THE_LIMIT = 1.6


def speed_against_memory(outcome: Outcome, limit: int | None) -> Chart:
    trials = outcome.trials
    trained = [record for record in trials if record.trained]
    failed = [r for r in trials if r.launched and r.finished and not r.trained and _peak(r)]
    ruled_out = [record for record in trials if not record.launched and record.out_of_memory and record.estimate]
    widest = max(map(_peak, trained + failed), default=0)
    is_limit_near = bool(limit and (limit < 3 * widest or ruled_out))
    edge = max(widest, _FURTHEST_BEYOND_THE_LIMIT * (limit or 0) * is_limit_near)
    near = [record for record in ruled_out if _peak(record) <= edge]
    unit, name = style.unit_for([edge])

    def points(label: str, records: list[Record], **marker: object) -> Config:
        return _points(label, records, [_peak(record) / unit for record in records], marker)

    by_number = {record.number: record for record in trials}
    front = points("front", [by_number[number] for number in outcome.front])
    data = [
        front | {"mode": "lines", "line": {"color": style.MEASURED, "width": 1, "shape": "hv"}, "hoverinfo": "skip"},
        points("trained", [record for record in trained if record.status == "ok"], color=style.MEASURED, opacity=0.7),
        points("stopped as slow", [record for record in trained if record.status == "slow"], color=style.QUIET),
        points("failed", failed, color=style.FAILED, symbol="x"),
        points("ruled out (predicted)", near, color=style.PREDICTED, symbol="circle-open"),
    ]
    for label, record, symbol in (("baseline", outcome.baseline, "diamond"), ("answer", outcome.best, "star")):
        if record and record.peak_bytes:
            colour = style.INK if label == "baseline" else "#f2b705"
            data.append(
                points(label, [by_number[record.number]], color=colour, symbol=symbol, size=15, line={"width": 1})
            )
    caption = "Single trials. Up and left is better. What did not train lies on the floor."
    if beyond := len(ruled_out) - len(near):
        caption += f" {beyond} more were ruled out further right."
    shapes = style.limit_line("x", limit / unit if limit and is_limit_near else None)
    plot = style.plot(data, f"peak memory, {name}", "tokens/s", shapes=shapes, yaxis={"rangemode": "tozero"})
    bases: list[Basis] = ["measured", "predicted"] if near else ["measured"]
    return Chart("Speed against memory", caption, bases, plot)


def progress(trials: list[Record]) -> Chart:
    launched = [record for record in trials if record.launched and record.finished]
    places = {record.number: place for place, record in enumerate(launched, 1)}
    speeds = [_speed(record) for record in launched]

    def points(label: str, is_trained: bool, **marker: object) -> Config:
        records = [record for record in launched if bool(_speed(record)) == is_trained]
        return _points(label, records, [places[record.number] for record in records], marker)

    best = {"name": "best so far", "x": list(places.values()), "y": list(itertools.accumulate(speeds, max))}
    data = [
        best | {"mode": "lines", "line": {"color": style.INK, "shape": "hv"}, "hoverinfo": "skip"},
        points("trained", True, color=style.MEASURED, opacity=0.7),
        points("failed", False, color=style.FAILED, symbol="x"),
    ]
    x_axis = {"dtick": 1} if len(launched) < 12 else {}
    plot = style.plot(data, "trials launched", "tokens/s", xaxis=x_axis, yaxis={"rangemode": "tozero"})
    caption = "Single trials are noisy: the figures at the top are from repeated runs."
    return Chart("Progress over the search", caption, ["measured"], plot)


def _points(label: str, records: list[Record], x: list[float], marker: Config) -> Config:
    return {
        "name": label,
        "mode": "markers",
        "x": x,
        "y": list(map(_speed, records)),
        "text": [style.hover(f"trial {r.number}: {r.status}", r.knobs, describe_record(r)) for r in records],
        "hoverinfo": "text",
        "marker": {"size": 9} | marker,
    }


def _speed(record: Record) -> float:
    return (record.tokens_per_s or 0) if record.trained else 0


def _peak(record: Record) -> int:
    return record.peak_bytes or (record.estimate.peak_bytes if record.estimate else 0)
