"""Sizes, durations and counts, as people write them."""

import math
import re

from autotune.spec.errors import BadInput

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
TIB = 1024 * GIB
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": KIB, "mib": MIB, "gib": GIB, "tib": TIB}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT = r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*([a-z]*)\s*"  # a number and its unit
_MAX_LIKELY_GIB = 256  # a larger number without a unit is more likely in MiB, as nvidia-smi shows it
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


def parse_size(value: object) -> int:
    """Reads a size such as 40GiB, as bytes."""
    match = re.fullmatch(_AMOUNT, str(value).strip().lower())
    if not match:
        raise BadInput(f"'{value}' is not a size. Write it like 40GiB or 500MB.")
    number, unit = match.groups()
    if not unit:
        raise BadInput(f"'{value}' has no unit. Did you mean {number}{_likely_unit(float(number))}?")
    if unit not in _BYTES:
        prefix = unit[0].upper() if unit[0] in "kmgt" else "G"
        raise BadInput(f"'{value}' has an unknown unit. Did you mean {number}{prefix}iB or {number}{prefix}B?")
    size = round(float(number) * _BYTES[unit])
    if size <= 0:
        raise BadInput(f"'{value}' must be more than zero, like 40GiB.")
    return size


def _likely_unit(number: float) -> str:
    if number < _MAX_LIKELY_GIB:
        return "GiB"
    return "MiB" if number < MIB else "B"


def parse_duration(value: object) -> float:
    """Reads a duration such as 1h30m, as seconds."""
    text = str(value).strip().lower()
    parts = re.findall(_AMOUNT, text)
    if parts == [(text, "")]:
        raise BadInput(f"'{value}' has no unit. Did you mean {text}m (minutes) or {text}s (seconds)?")
    left_over = re.sub(_AMOUNT, "", text)
    if not parts or left_over or any(unit not in _SECONDS for _, unit in parts):
        raise BadInput(f"'{value}' is not a duration. Write it like 90s, 30m or 1h30m.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds <= 0:
        raise BadInput(f"'{value}' must be more than zero, like 30m.")
    return seconds


def parse_count(value: object, minimum: int = 0) -> int:
    """Reads a whole number, also when it is written 5e8, 512.0 or in quotes."""
    try:
        number = value if type(value) is int else float(str(value))
    except ValueError:
        number = math.nan
    if isinstance(number, float) and not math.isfinite(number):
        raise BadInput(f"'{value}' is not a whole number. Write digits only, like {max(minimum, 8)}.")
    if number != int(number) or number < minimum:
        nearest = max(minimum, round(number))
        raise BadInput(f"'{value}' must be a whole number from {minimum} up. The nearest is {nearest}.")
    return int(number)


def parse_flag(value: object) -> bool:
    """Reads true or false, in any of their usual spellings."""
    text = str(value).strip().lower()
    if text not in _TRUE_WORDS + _FALSE_WORDS:
        raise BadInput(f"'{value}' must be true or false.")
    return text in _TRUE_WORDS


def divisors(number: int) -> list[int]:
    """Gives every whole number that divides `number`, smallest first."""
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def format_size(size: float) -> str:
    """Writes bytes in the largest unit that suits, in a form that `parse_size` reads."""
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= unit:
            decimals = 1 if abs(size) >= 100 * unit else 2
            return f"{size / unit:.{decimals}f} {name}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """Writes seconds as 45s, 2m05s or 1h30m."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
