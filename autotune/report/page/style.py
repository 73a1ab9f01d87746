"""How charts look. What was measured is solid and blue. What is predicted is hollow or hatched, and purple."""

import html
import textwrap
from collections.abc import Iterable

from autotune.spec.data import Candidate, Config
from autotune.spec.knobs import describe
from autotune.spec.units import GIB, MIB

MEASURED, PREDICTED, FAILED, QUIET, INK = "#1f5fbf", "#7b3fa0", "#c5342b", "#8b95a3", "#1c2430"
MEASURED_SHADES = ("#123a75", MEASURED, "#7fa9e6")
_PARTS = ("#7b3fa0", "#d1609e", "#e08a1e", "#2a9d8f", "#8a6d3b", "#6b8e23", QUIET)
_HATCHES = "/\\x-|+."


def hatched(position: int = 0) -> Config:
    colour = _PARTS[position % len(_PARTS)]
    pattern = {
        "shape": _HATCHES[position % len(_HATCHES)],
        "fgcolor": colour,
        "bgcolor": "#fff",
        "solidity": 0.4,
        "size": 6,
    }
    return {"color": colour, "pattern": pattern, "line": {"color": colour, "width": 1}}


def plot(data: list[Config], x: str, y: str, **layout: object) -> Config:
    def axis(title: str, more: object) -> Config:
        plain = {"title": {"text": title}, "automargin": True, "gridcolor": "#e8ecf1", "zerolinecolor": QUIET}
        return plain | (more if isinstance(more, dict) else {})

    shared = {
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.02, "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
    }
    axes = {"xaxis": axis(x, layout.pop("xaxis", None)), "yaxis": axis(y, layout.pop("yaxis", None))}
    return {"data": [trace for trace in data if trace["x"]], "layout": shared | axes | layout}


def unit_for(sizes: Iterable[float]) -> tuple[int, str]:
    return (GIB, "GiB") if max(sizes, default=0) >= GIB else (MIB, "MiB")


def limit_line(axis: str, value: float | None, label: str = "limit") -> list[Config]:
    """As shapes of a layout."""
    other = "y" if axis == "x" else "x"
    place = {f"{axis}0": value, f"{axis}1": value, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    look = {"type": "line", "line": {"color": FAILED, "width": 2}, "name": label, "showlegend": True}
    return [place | look] if value else []


def hover(title: str, knobs: Candidate, text: str = "") -> str:
    """Plotly reads some markup in labels."""
    lines = [title, *textwrap.wrap(text[:240], 60), *textwrap.wrap(describe(knobs), 60)]
    return "<br>".join(html.escape(line, quote=False) for line in lines)
