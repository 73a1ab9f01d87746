"""A comparison of GPUs in words, and as a table for the terminal and the page alike."""

from typing import NamedTuple

from autotune.knobs.registry import describe, knobs_for_a_line
from autotune.report import ranges
from autotune.report.summary import Place, Section
from autotune.spec.notes import NoteKind, notes_of
from autotune.spec.prediction import ComparedGpu, PlanAnswer, Prediction
from autotune.spec.setup import Setup
from autotune.spec.units import format_count

_LEADS_IN = {"speed": "The fastest", "cost": "The cheapest", "seq_len": "The longest sequence", None: "The first"}
_FITS = {"nothing_fits": "no", "cannot_run": "cannot run", "failed": "unknown", "missing": "not planned"}


class Entry(NamedTuple):
    """An entry of the table has its words, and a number to sort by if it is one."""

    text: str
    order: float | None = None
    is_predicted: bool = False


def comparison_headline(answer: PlanAnswer) -> str:
    """Names the GPUs that lead."""
    planned = sum(row.status not in ("failed", "missing") for row in answer.comparison)
    count = len(answer.comparison)
    among = f"the {count} compared" if planned == count else f"the {planned} planned, out of {count}"
    leader = answer.comparison[0]
    if not leader.first:
        return f"Nothing {'fits as modelled' if answer.left_out else 'should fit'} on any GPU of {among}"
    where = f"{leader.seq_len} on {leader.label}" if answer.ranked_by == "seq_len" else leader.label
    return f"{_LEADS_IN[answer.ranked_by]} of {among}: {where}"


def comparison_sections(answer: PlanAnswer) -> list[Section]:
    """Gives the table, and what a reader must know about it."""
    if not answer.comparison:
        return []
    notes = [note.text for note in notes_of(answer) if note.kind is NoteKind.COMPARISON]
    notes += [f"On {row.label}, {row.shortfall}." for row in answer.comparison if row.shortfall]
    rest = f"The rest is the plan for {answer.comparison[0].label}. Each GPU's own is in a subfolder."
    return [
        Section(table_title(answer), _aligned(table_rows(answer)), Place.TERMINAL_ONLY),
        Section("About the comparison", [*notes, *_on_a_close_call(answer), rest], Place.TOP),
    ]


def table_title(answer: PlanAnswer) -> str:
    """Says what the table is for."""
    return f"GPUs, for {format_count(answer.tokens)} tokens" if answer.tokens else "GPUs"


def table_rows(answer: PlanAnswer) -> list[dict[str, Entry]]:
    """Gives each GPU's entries by their columns. A column that is empty for all of them is left out."""
    rows = [_entries(row, answer) for row in answer.comparison]
    columns = [column for column in rows[0] if any(row[column].text for row in rows)]
    return [{column: row[column] for column in columns} for row in rows]


def should_fit(entry: Prediction, setup: Setup) -> str:
    """Gives a config's verdict for a table."""
    verdict = "no" if entry.fits is False else "tightly" if entry.tight else "yes"
    return f"{verdict}, as modelled" if entry.caveat or entry.save_failure or setup.modelled.left_out else verdict


def _entries(row: ComparedGpu, answer: PlanAnswer) -> dict[str, Entry]:
    first, empty = row.first, Entry("")

    def predicted(value: float | None) -> Entry:
        return Entry(ranges.with_range(value, first), value, True) if first and value else empty

    return {
        "GPUs": Entry(row.label),
        "should fit": Entry(should_fit(first, answer.setup) if first else _FITS[row.status]),
        "sequence": Entry(str(row.seq_len), row.seq_len) if first and answer.find == "seq_len" else empty,
        "tokens/s": Entry(ranges.speed(first, unit=""), first.predicted_tokens_per_s, True) if first else empty,
        "hours": predicted(first.hours if first else None),
        "price": Entry(ranges.format_price(row.price), row.price) if row.price else empty,
        "cost": predicted(first.cost if first else None),
        "cost of 1B tokens": predicted(first.cost_per_billion_tokens if first and not answer.tokens else None),
        "first config": Entry(describe(knobs_for_a_line(first.knobs))) if first else empty,
    }


def _aligned(rows: list[dict[str, Entry]]) -> list[str]:
    lines = [list(rows[0]), *([entry.text for entry in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _on_a_close_call(answer: PlanAnswer) -> list[str]:
    """Warns if the runner-up's figure lies within the leader's range."""
    fitting = [(row.label, row.first) for row in answer.comparison if row.first]
    if len(fitting) < 2 or answer.ranked_by == "seq_len":
        return []
    (leader, best), (runner_up, next_best) = fitting[:2]
    if answer.ranked_by == "cost":
        ahead, behind = best.cost_per_billion_tokens or 0, next_best.cost_per_billion_tokens or 0
    else:
        ahead, behind = 1 / best.predicted_tokens_per_s, 1 / next_best.predicted_tokens_per_s
    ends = ranges.range_of(ahead, best)
    if ends and behind <= ends[1]:
        return [f"{runner_up} is within the error of the prediction for {leader}, so either may lead."]
    return []
