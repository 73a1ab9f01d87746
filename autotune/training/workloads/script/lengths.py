"""How long a script's rows may get. Its first batches do not show that, and the one long row comes hours in."""

import argparse
import dataclasses
import inspect
import time
from collections.abc import Iterator, Mapping
from typing import Any

from autotune.spec.data import Config

# The most specific first, because max_length may also be a setting for generation.
_LIMIT_NAMES = (
    "cutoff_len",
    "sequence_len",
    "max_seq_length",
    "max_seq_len",
    "block_size",
    "model_max_length",
    "max_length",
)
_MAX_REAL_LIMIT = 100_000_000  # transformers writes "no limit" as 1e30
_MAX_SECONDS_OF_READING = 10.0  # a data set that tokenizes as it is read can take hours


def stated_limits() -> dict[str, int]:
    """Gives the limits in the settings that the script holds. It must be called from within the script."""
    found: dict[str, int] = {}
    for settings in _settings_on_the_stack():
        for name in _LIMIT_NAMES:
            value = vars(settings).get(name)
            if type(value) is int and 0 < value < _MAX_REAL_LIMIT:
                found.setdefault(name, value)
    return {name: found[name] for name in _LIMIT_NAMES if name in found}


def limit_fields(limits: dict[str, int], longest_seen: int) -> Config:
    """Gives the fields of a `Survey` for the limit. One that a batch has already passed limits something else."""
    for name, limit in limits.items():
        if limit >= longest_seen:
            return {"length_limit": limit, "length_limit_name": name}
    return {}


def longest_row(dataset: Any) -> int | None:
    """Gives the most tokens in any row of a data set, or None if its rows are not tokens or take too long to read."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        return None
    try:
        return _longest_in_arrow(dataset) or _longest_by_reading(dataset)
    except Exception:  # whatever the user's class raises, for it need not be made to be read like this
        return None


def _settings_on_the_stack() -> Iterator[object]:
    """Gives the dataclasses and namespaces that the running functions hold, themselves or as an object's `args`."""
    frame = inspect.currentframe()
    while frame:
        is_ours = str(frame.f_globals.get("__package__")).startswith("autotune.")
        for value in [] if is_ours else list(frame.f_locals.values()):
            attributes = inspect.getattr_static(value, "args", None)
            yield from filter(_is_settings, (value, attributes))
        frame = frame.f_back


def _is_settings(value: object) -> bool:
    kind = type(value)
    is_record = issubclass(kind, argparse.Namespace) or (dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"))
    # These have a max_length too, which is about generation.
    is_about_generation = kind.__name__.startswith("Generat") or kind.__module__.startswith("transformers.models.")
    return is_record and not is_about_generation


def _longest_in_arrow(dataset: Any) -> int | None:
    """A Hugging Face data set knows its rows' lengths without reading them."""
    is_tokenized = "input_ids" in (getattr(dataset, "column_names", None) or ())
    if not is_tokenized or not hasattr(dataset, "with_format"):
        return None
    batches = dataset.select_columns("input_ids").with_format("arrow").iter(batch_size=10_000)
    lengths = (chunk.value_lengths() for batch in batches for chunk in batch["input_ids"].chunks)
    return max(int(chunk.to_numpy().max(initial=0)) for chunk in lengths)


def _longest_by_reading(dataset: Any) -> int | None:
    deadline = time.monotonic() + _MAX_SECONDS_OF_READING
    longest = 0
    for index in range(len(dataset)):
        row = dataset[index]
        tokens = row["input_ids"] if isinstance(row, Mapping) else row
        if isinstance(tokens, str | tuple) or time.monotonic() > deadline:
            return None
        longest = max(longest, len(tokens))
    return longest
