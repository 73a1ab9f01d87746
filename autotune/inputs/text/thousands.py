"""Finds a number whose thousands are set off by commas, which YAML and JSON would read as several."""

import re

from autotune.spec.errors import BadInput

_GROUPED_NUMBER = re.compile(r"\d{1,3}(,\d{3})+(?!\w)")


def check_no_grouped_number(text: str, start: int, is_in_list: bool, place: str) -> None:
    """Raises `BadInput` if the value at `start` is the first group of a number such as 4,096.

    In a list, only a leading zero tells such a number from several, as [128,256,512] is.
    """
    number = _GROUPED_NUMBER.match(text, start, start + 100)
    if number and (not is_in_list or ",0" in number[0]):
        parts = number[0].split(",")
        raise BadInput(
            f"{place}: {number[0]} would be read as {len(parts)} values, because a comma ends a value. "
            f"Write {''.join(parts)}, or put a space after each comma that does end one."
        )
