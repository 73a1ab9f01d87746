"""Sizes, durations and counts, as people write them."""

import math
import re

from autotune.spec.errors import BadInput

KIB, MIB, GIB, TIB = (1 << 10 * power for power in (1, 2, 3, 4))
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": KIB, "mib": MIB, "gib": GIB, "tib": TIB}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT = r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*([a-z]*)\s*"


def parse_size(value: object) -> int:
    match = re.fullmatch(_AMOUNT, str(value).strip().lower())
    if not match:
        raise BadInput(f"'{value}' is not a size. Write it like 40GiB or 500MB.")
    number, unit = match.groups()
    if not unit:
        likely = "GiB" if float(number) < 256 else "MiB" if float(number) < MIB else "B"
        raise BadInput(f"'{value}' has no unit. Did you mean {number}{likely}?")
    if unit not in _BYTES:
        prefix = unit[0].upper() if unit[0] in "kmgt" else "G"
        raise BadInput(f"'{value}' has an unknown unit. Did you mean {number}{prefix}iB or {number}{prefix}B?")
    size = round(float(number) * _BYTES[unit])
    if size <= 0:
        raise BadInput(f"'{value}' must be more than zero, like 40GiB.")
    return size


def parse_duration(value: object) -> float:
    text = str(value).strip().lower()
    parts = re.findall(_AMOUNT, text)
    if len(parts) == 1 and parts[0] == (text, ""):
        raise BadInput(f"'{value}' has no unit. Did you mean {text}m (minutes) or {text}s (seconds)?")
    if not parts or re.sub(_AMOUNT, "", text) or any(unit not in _SECONDS for _, unit in parts):
        raise BadInput(f"'{value}' is not a duration. Write it like 90s, 30m or 1h30m.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds <= 0:
        raise BadInput(f"'{value}' must be more than zero, like 30m.")
    return seconds


def parse_count(value: object, least: int = 0) -> int:
    """A whole number, also when it is written 5e8, 512.0 or in quotes."""
    try:
        number = value if type(value) is int else float(str(value))
    except ValueError:
        number = math.nan
    if isinstance(number, float) and not math.isfinite(number):
        raise BadInput(f"'{value}' is not a whole number. Write digits only, like {max(least, 8)}.")
    if number != int(number) or number < least:
        raise BadInput(f"'{value}' must be a whole number from {least} up. The nearest is {max(least, round(number))}.")
    return int(number)


def parse_flag(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise BadInput(f"'{value}' must be true or false.")
    return text in ("true", "yes", "on", "1")


def format_size(size: float) -> str:
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= unit:
            return f"{size / unit:.{1 if abs(size) >= 100 * unit else 2}f} {name}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
