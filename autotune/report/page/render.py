"""The parts of a page, and its HTML."""

import json
from dataclasses import dataclass, field
from typing import Literal

import jinja2

from autotune.report.summary import Section
from autotune.spec.data import Config

Basis = Literal["measured", "predicted"]

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune.report", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Figure:
    """One large number."""

    title: str
    value: str
    detail: str
    basis: Basis
    share: float | None = None  # of a limit, shown as a bar


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    bases: list[Basis]
    plot: Config  # as Plotly takes it
    rows: int = 0  # of two lines of text, which it must be high enough for


@dataclass(frozen=True)
class Cell:
    text: str
    order: float | None = None  # to sort by, if it is a number
    is_predicted: bool = False
    link: str | None = None
    more: str | None = None  # folded away, such as the end of a log


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    caption: str = ""


@dataclass(frozen=True)
class Page:
    headline: str
    job: str
    warnings: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    answer: list[Section] = field(default_factory=list)
    paste: tuple[str, str] | None = None  # a file's name and its content
    charts: list[Chart] = field(default_factory=list)
    table: Table | None = None
    details: list[Section] = field(default_factory=list)


def config_text(config: Config) -> str:
    """JSON that is short enough to read at a glance, with what was tuned first."""
    zero = json.dumps(config.get("zero_optimization", {}), indent=2).replace("\n", "\n  ")
    others = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in config.items() if key != "zero_optimization"]
    return "{\n  " + ",\n  ".join([f'"zero_optimization": {zero}', *others]) + "\n}"


def render_page(page: Page) -> str:
    from plotly.offline import get_plotlyjs

    return _TEMPLATES.get_template("page.html").render(page=page, plotly=get_plotlyjs() if page.charts else "")


def render_top(page: Page) -> str:
    """The answer alone, with no script, for a notebook."""
    return _TEMPLATES.get_template("top.html").render(page=page)
