"""Table cells for the figures that every page shows."""

from autotune.knobs.registry import KNOBS, MAIN_KNOBS, show_value
from autotune.report.page.render import Cell
from autotune.spec.data import Candidate
from autotune.spec.units import format_size


def speed(value: float | None, is_predicted: bool = False, is_extrapolated: bool = False) -> Cell:
    """Gives the cell for a number of tokens a second."""
    if not value:
        return Cell("")
    mark = "*" if is_extrapolated else ""
    return Cell(f"{mark}{value:,.0f}", value, is_predicted)


def size(value: int | None, is_predicted: bool = False) -> Cell:
    """Gives the cell for a number of bytes."""
    return Cell(format_size(value), value, is_predicted) if value else Cell("")


def knob_columns(candidates: list[Candidate]) -> list[str]:
    """Names the knobs that get a column: the main ones, and after them the notable ones that vary."""
    names = list(MAIN_KNOBS)
    for name, knob in KNOBS.items():
        if knob.is_main or not knob.is_notable:
            continue
        if knob.applied_with:  # it is an option of another knob, and is left to the row's details
            continue
        values = {candidate[name] for candidate in candidates if name in candidate}
        if len(values) > 1:
            names.append(name)
    return names


def knobs(candidate: Candidate, names: list[str]) -> list[Cell]:
    """Gives a candidate's cells for the knobs' columns."""
    return [Cell(show_value(candidate.get(name, ""))) for name in names]
