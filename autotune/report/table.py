"""The trials as a table."""

import pandas as pd

from autotune.knobs.registry import KNOBS
from autotune.spec.record import Record

_FIRST = ("number", "status", "launched", "tokens_per_s", "tokens_per_s_spread", "peak_bytes", "peak_phase")
_LAST = ("extrapolated", "reserved_bytes", "allocator_retries", "host_peak_bytes", "seconds", "reason", "log")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def trial_table(records: list[Record]) -> pd.DataFrame:
    """Gives a row for each trial, with a column for each knob that any of them has."""
    knobs = [name for name in KNOBS if any(name in record.knobs for record in records)]
    rows = [record.model_dump(include={*_FIRST, *_LAST}) | record.knobs for record in records]
    table = pd.DataFrame(rows, columns=[*_FIRST, *knobs, *_LAST])
    for column in table.columns:
        types = {type(row[column]) for row in rows if row.get(column) is not None}
        if types == {int}:  # a missing value would turn whole numbers into floats
            table[column] = table[column].astype("Int64")
    return table


def as_csv(table: pd.DataFrame) -> str:
    """Gives the table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell

    texts = table.select_dtypes(exclude=["number", "bool"]).columns
    return table.assign(**{name: table[name].map(as_text) for name in texts}).to_csv(index=False)
