"""Table cells for the figures that every page shows."""

from collections.abc import Iterable

from autotune.report.page.render import Cell
from autotune.spec.data import Candidate
from autotune.spec.knobs import MAIN_KNOBS, show_value
from autotune.spec.units import format_size

_KNOBS_IF_THEY_VARY = ("offload_optimizer", "offload_param", "compile", "optimizer")


def speed(value: float | None, is_predicted: bool = False, is_extrapolated: bool = False) -> Cell:
    return Cell(f"{'*' * is_extrapolated}{value:,.0f}", value, is_predicted) if value else Cell("")


def size(value: int | None, is_predicted: bool = False) -> Cell:
    return Cell(format_size(value), value, is_predicted) if value else Cell("")


def telling_knobs(candidates: Iterable[Candidate]) -> list[str]:
    values = {(name, knobs[name]) for knobs in candidates for name in _KNOBS_IF_THEY_VARY if name in knobs}
    names = [name for name, _ in values]
    return [*MAIN_KNOBS, *(name for name in _KNOBS_IF_THEY_VARY if names.count(name) > 1)]


def knobs(candidate: Candidate, names: list[str]) -> list[Cell]:
    return [Cell(show_value(candidate.get(name, ""))) for name in names]
