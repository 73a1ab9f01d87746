"""How charts look. What was measured is solid and blue. What is predicted is hollow or hatched, and purple."""

import html
import textwrap
from collections.abc import Iterable

from autotune.knobs.registry import describe
from autotune.spec.data import Candidate, Config
from autotune.spec.units import GIB, MIB

MEASURED = "#1f5fbf"
PREDICTED = "#7b3fa0"
FAILED = "#c5342b"
ANSWER = "#f2b705"
QUIET = "#8b95a3"
INK = "#1c2430"
MEASURED_SHADES = ("#123a75", MEASURED, "#7fa9e6")
_PARTS = (PREDICTED, "#d1609e", "#e08a1e", "#2a9d8f", "#8a6d3b", "#6b8e23", QUIET, "#b5523b", "#4a4a8a")
_HATCHES = "/\\x-|+."
# Plotly does not wrap a label, and a long one would cover the chart. Both are in characters.
_HOVER_WIDTH = 60
_MAX_HOVER_TEXT = 240


def hatched(position: int = 0) -> Config:
    """Gives the look of a predicted bar or area. Each position has a colour and a pattern of its own."""
    colour = _PARTS[position % len(_PARTS)]
    pattern = {
        "shape": _HATCHES[position % len(_HATCHES)],
        "fgcolor": colour,
        "bgcolor": "#fff",
        "solidity": 0.4,
        "size": 6,
    }
    return {"color": colour, "pattern": pattern, "line": {"color": colour, "width": 1}}


def plot(
    data: list[Config],
    x_title: str,
    y_title: str,
    xaxis: Config | None = None,
    yaxis: Config | None = None,
    **layout: object,
) -> Config:
    """Gives a plot for Plotly, without the traces that are empty. The keyword arguments add to its layout."""
    shared = {
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.02, "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
    }
    axes = {"xaxis": _axis(x_title, xaxis), "yaxis": _axis(y_title, yaxis)}
    return {"data": [trace for trace in data if trace["x"]], "layout": shared | axes | layout}


def _axis(title: str, settings: Config | None) -> Config:
    plain = {"title": {"text": title}, "automargin": True, "gridcolor": "#e8ecf1", "zerolinecolor": QUIET}
    plain["exponentformat"] = "none"  # or Plotly writes 20k and 50µ
    return plain | (settings or {})


def unit_for(sizes: Iterable[float]) -> tuple[int, str]:
    """Gives the unit for an axis with these sizes: its bytes, and its name."""
    return (GIB, "GiB") if max(sizes, default=0) >= GIB else (MIB, "MiB")


def limit_line(axis: str, limit: int | None, unit: int, label: str = "limit") -> list[Config]:
    """Gives a layout's shapes: a line across the chart at `limit` bytes on the axis, if there is a limit."""
    if not limit:
        return []
    other = "y" if axis == "x" else "x"
    value = limit / unit
    place = {f"{axis}0": value, f"{axis}1": value, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    look = {"type": "line", "line": {"color": FAILED, "width": 2}, "name": label, "showlegend": True}
    return [place | look]


def hover(title: str, knobs: Candidate, text: str = "") -> str:
    """Gives a point's label. It is escaped, because Plotly reads some markup in labels."""
    lines = [title]
    lines += textwrap.wrap(text[:_MAX_HOVER_TEXT], _HOVER_WIDTH)
    lines += textwrap.wrap(describe(knobs), _HOVER_WIDTH)
    return "<br>".join(html.escape(line, quote=False) for line in lines)
