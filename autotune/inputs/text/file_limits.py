"""How large a user's file may be. Each limit is checked before the work that it would make slow."""

from autotune.spec.errors import BadInput
from autotune.spec.units import MIB, format_size

# Far above any real config, and low enough that a wrong file is refused at once.
MAX_BYTES = 4 * MIB
MAX_DEPTH = 32
MAX_VALUES = 200_000


def too_large(place: object) -> BadInput:
    """Makes the error for a file of too many bytes."""
    return BadInput(f"{place}: is larger than {format_size(MAX_BYTES)}. Check that it is the right file.")


def too_deep(place: object) -> BadInput:
    """Makes the error for a file that is nested too deeply."""
    return BadInput(f"{place}: is nested more than {MAX_DEPTH} levels deep. Check that it is the right file.")


def too_many(place: object) -> BadInput:
    """Makes the error for a file of too many values."""
    return BadInput(f"{place}: holds more than {MAX_VALUES:,} values. Check that it is the right file.")


def too_many_aliases(place: object) -> BadInput:
    """Makes the error for a small file that would expand to too many values."""
    return BadInput(f"{place}: its aliases expand to more than {MAX_VALUES:,} values. Write the values out.")
