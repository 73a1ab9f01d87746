"""The parts of a page, and its HTML."""

from dataclasses import dataclass, field
from typing import Literal

import jinja2

from autotune.report.next_steps import COMMAND_INDENT
from autotune.report.page.config_box import ConfigBox
from autotune.report.summary import Place, Section
from autotune.spec.data import Config

Basis = Literal["measured", "predicted"]

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune.report", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.tests["command"] = lambda line: line.startswith(COMMAND_INDENT)


@dataclass(frozen=True)
class Figure:
    """A figure is one large number at the top of a page."""

    title: str
    value: str
    detail: str
    basis: Basis
    share: float | None = None  # of a limit, shown as a bar


@dataclass(frozen=True)
class Chart:
    """A chart is a plot with its title, and says whether it shows measurements, predictions or both."""

    title: str
    caption: str
    bases: list[Basis]
    plot: Config  # as Plotly takes it
    rows: int = 0  # it must be high enough for this many labels of two lines each


@dataclass(frozen=True)
class Cell:
    """A cell is one entry of a table."""

    text: str
    order: float | None = None  # to sort by, if it is a number
    is_predicted: bool = False
    link: str | None = None
    more: str | None = None  # folded away, such as the end of a log


@dataclass(frozen=True)
class Table:
    """A table has rows that the reader can sort by any column."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]
    caption: str = ""


@dataclass(frozen=True)
class Page:
    """A page holds all that a report shows, from top to bottom."""

    headline: str
    job: str
    modelled: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    next_steps: list[Section] = field(default_factory=list)
    first_table: Table | None = None  # where the answer itself is a table
    figures: list[Figure] = field(default_factory=list)
    answer: list[Section] = field(default_factory=list)
    config: ConfigBox | None = None
    charts: list[Chart] = field(default_factory=list)
    table: Table | None = None
    details: list[Section] = field(default_factory=list)


def placed(sections: list[Section], place: Place) -> list[Section]:
    """Gives the sections that belong in one place of a page."""
    return [section for section in sections if section.place is place]


def render_page(page: Page) -> str:
    """Gives the whole page as one file, with Plotly in it."""
    from plotly.offline import get_plotlyjs

    return _TEMPLATES.get_template("page.html").render(page=page, plotly=get_plotlyjs() if page.charts else "")


def render_top(page: Page) -> str:
    """Gives the answer alone, with no script, for a notebook."""
    return _TEMPLATES.get_template("top.html").render(page=page)
