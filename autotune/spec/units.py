"""Sizes, durations and counts, as people write them."""

import math
import re

from autotune.spec import limits
from autotune.spec.errors import BadInput

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
TIB = 1024 * GIB
_BYTES = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    # The letter alone is Slurm's form, and the letter with an i is that of Kubernetes.
    **dict.fromkeys(("k", "ki", "kib"), KIB),
    **dict.fromkeys(("m", "mi", "mib"), MIB),
    **dict.fromkeys(("g", "gi", "gib"), GIB),
    **dict.fromkeys(("t", "ti", "tib"), TIB),
}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
# What a letter after a count stands for. People say 500M parameters for 5e8, and 4k tokens for 4096.
_DECIMAL_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_BINARY_SUFFIXES = {"": 1, "k": KIB, "m": MIB}

_AMOUNT = r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*([a-z]*)\s*"  # a number and its unit
_COUNT = re.compile(r"(?P<number>[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?)\s*(?P<suffix>[a-z]*)")
_DOTS_BETWEEN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,'\s]\d{3})+")
_NUMBER_WORDS = {"thousand": "k", "million": "m", "billion": "b", "bn": "b", "trillion": "t"}
_SLURM_TIMES = (
    re.compile(r"(?P<h>\d+):(?P<m>\d\d?):(?P<s>\d\d?)"),
    re.compile(r"(?P<d>\d+)-(?P<h>\d\d?):(?P<m>\d\d?)(:(?P<s>\d\d?))?"),
    re.compile(r"(?P<d>\d+)-(?P<h>\d\d|0)"),
)
_TIME_IN_TWO_PARTS = re.compile(r"(\d+):(\d\d)")
_MAX_LIKELY_GIB = 256  # a larger number without a unit is more likely in MiB, as nvidia-smi shows it
_MAX_LIKELY_SEQUENCES = 64 * KIB  # a larger batch that is written with k or M is more likely in tokens
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


def _number_text(value: object) -> str:
    """Gives the text of one number with its unit, in lower case."""
    text = str(value).strip().lower()
    limits.check_length(text, limits.MAX_NUMBER_LENGTH)
    if isinstance(value, str) and re.search(r"\d,\s*\d", text):
        raise BadInput(
            f"'{value}' has a comma, which could separate thousands, decimals or several values. "
            "Write one number without commas, and with a point before any decimals."
        )
    return text


def parse_size(value: object) -> int:
    """Reads a size such as 40GiB, 500MB or Slurm's 40G, as bytes."""
    match = re.fullmatch(_AMOUNT, _number_text(value))
    if not match:
        raise BadInput(f"'{value}' is not a size. Write it like 40GiB or 500MB.")
    number, unit = match.groups()
    if not unit:
        raise BadInput(f"'{value}' has no unit. Did you mean {number}{_likely_unit(float(number))}?")
    if unit not in _BYTES:
        raise BadInput(f"'{value}' has an unknown unit. Use KiB, MiB, GiB or TiB, or kB, MB, GB or TB.")
    size = round(float(number) * _BYTES[unit])
    if size <= 0:
        raise BadInput(f"'{value}' must be more than zero, like 40GiB.")
    limits.check_limit(size, limits.MAX_BYTES, "bytes")
    return size


def _likely_unit(number: float) -> str:
    if number < _MAX_LIKELY_GIB:
        return "GiB"
    return "MiB" if number < MIB else "B"


def parse_duration(value: object) -> float:
    """Reads a duration such as 1h30m, or Slurm's 01:30:00 and 1-00:00:00, as seconds."""
    text = _number_text(value)
    two_parts = _TIME_IN_TWO_PARTS.fullmatch(text)
    if two_parts:
        first, second = map(int, two_parts.groups())
        raise BadInput(
            f"'{value}' could be hours and minutes, or minutes and seconds as in Slurm. "
            f"Write {first}h{second:02}m or {first}m{second:02}s."
        )
    parts = _slurm_parts(text) or re.findall(_AMOUNT, text)
    if parts == [(text, "")]:
        raise BadInput(f"'{value}' has no unit. Did you mean {text}m (minutes) or {text}s (seconds)?")
    is_whole_text = _slurm_parts(text) or not re.sub(_AMOUNT, "", text)
    if not parts or not is_whole_text or any(unit not in _SECONDS for _, unit in parts):
        raise BadInput(f"'{value}' is not a duration. Write it like 90s, 30m, 1h30m or 01:30:00.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds <= 0:
        raise BadInput(f"'{value}' must be more than zero, like 30m.")
    limits.check_limit(seconds, limits.MAX_SECONDS, "seconds")
    return seconds


def _slurm_parts(text: str) -> list[tuple[str, str]]:
    """Gives each number of a time in Slurm's form with its unit, or nothing if it has another form."""
    for form in _SLURM_TIMES:
        match = form.fullmatch(text)
        if match:
            return [(number, unit) for unit, number in match.groupdict().items() if number]
    return []


def parse_count(value: object, minimum: int = 0) -> int:
    """Reads a whole number, also when it is written 5e8, 500M, 512.0 or in quotes."""
    return _whole_number(value, minimum, _DECIMAL_SUFFIXES)


def parse_binary_count(value: object) -> int:
    """Reads a number of things that come in powers of two, such as GPUs. Here 4k is 4096."""
    return _whole_number(value, 1, _BINARY_SUFFIXES)


def parse_tokens(value: object) -> int:
    """Reads a length in tokens, such as 4096, 4k or '32K tokens'."""
    if isinstance(value, str):
        value = re.sub(r"(?i)tokens?$", "", value.strip()).strip() or value
    tokens = parse_binary_count(value)
    limits.check_limit(tokens, limits.MAX_SEQ_LEN, "tokens")
    return tokens


def parse_training_tokens(value: object) -> int:
    """Reads the tokens of a whole training, such as 1e9, 10B, '1,000,000' or '2 trillion'. Here 1M is a million."""
    if isinstance(value, str):
        value = _plain_count(re.sub(r"(?i)tokens?$", "", value.strip()).strip() or value)
    tokens = parse_count(value, minimum=1)
    limits.check_limit(tokens, limits.MAX_TRAINING_TOKENS, "tokens")
    return tokens


def _plain_count(text: str) -> str:
    """Takes out the marks between thousands, and shortens a word such as billion to its letter."""
    if _GROUPED_DIGITS.fullmatch(text):  # with a letter after them, as in 1,500B, they could be decimals
        return re.sub(r"\D", "", text)
    return re.sub(r"[A-Za-z]+$", lambda word: _NUMBER_WORDS.get(word[0].lower(), word[0]), text)


def parse_batch(value: object) -> int:
    """Reads a number of sequences. Papers give their batches in tokens, which must not pass for one."""
    text = "" if type(value) is int else _number_text(value)
    sequences = None if "token" in text else parse_binary_count(value)
    if sequences is None or (text.endswith(("k", "m")) and sequences > _MAX_LIKELY_SEQUENCES):
        raise BadInput(
            f"'{value}' looks like a number of tokens, and a batch counts sequences. "
            "Divide it by the sequence length, or write it in digits if it is sequences."
        )
    limits.check_limit(sequences, limits.MAX_GLOBAL_BATCH, "sequences")
    return sequences


def _whole_number(value: object, minimum: int, suffixes: dict[str, int]) -> int:
    number = value if type(value) is int else _number_with_suffix(value, suffixes)
    if number is None:
        raise BadInput(f"'{value}' is not a whole number. Write digits only, like {max(minimum, 8)}.")
    if number != int(number) or number < minimum:
        nearest = max(minimum, round(number))
        raise BadInput(f"'{value}' must be a whole number from {minimum} up. The nearest is {nearest}.")
    return int(number)


def _number_with_suffix(value: object, suffixes: dict[str, int]) -> float | None:
    text = _number_text(value)
    if _DOTS_BETWEEN_THOUSANDS.fullmatch(text):
        raise BadInput(f"'{value}' has a point, which could separate thousands or decimals. Write digits only.")
    match = _COUNT.fullmatch(text)
    if not match:
        return None
    suffix = match["suffix"]
    if suffix in _BYTES and suffix.endswith("b") and suffix != "b":
        raise BadInput(f"'{value}' is a size in bytes, and this is a count. Write how many there are.")
    if suffix not in suffixes:
        return None
    if match["number"].isdecimal():  # a float would lose the last digits of a long seed
        return int(match["number"]) * suffixes[suffix]
    number = round(float(match["number"]) * suffixes[suffix], 3) if suffix else float(match["number"])
    return number if math.isfinite(number) else None


def is_flag(value: object) -> bool:
    """Tells whether a value is true or false, in any of their usual spellings."""
    return str(value).strip().lower() in _TRUE_WORDS + _FALSE_WORDS


def parse_flag(value: object) -> bool:
    """Reads true or false, in any of their usual spellings."""
    if not is_flag(value):
        raise BadInput(f"'{value}' must be true or false.")
    return str(value).strip().lower() in _TRUE_WORDS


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


def format_rounded(number: float, digits: int = 3) -> str:
    """Writes a number with this many significant digits, and without an exponent: 12,300 or 0.0457."""
    if not number:
        return "0"
    rounded = float(f"{number:.{digits}g}")
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(rounded))))
    return f"{rounded:,.{decimals}f}"


def format_plain(number: float, digits: int) -> str:
    """Writes a number as `format_rounded` does, without the zeros at the end of its decimals: 2.5 or 4,600."""
    if not math.isfinite(number):
        return str(number)
    text = format_rounded(number, digits)
    return text.rstrip("0").removesuffix(".") if "." in text else text


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """Writes a count with its noun, as in '1 trial' and '2 trials'. Give `plural` where an s does not make it."""
    if count == 1:
        return f"1 {singular}"
    return f"{count:,} {plural or singular + 's'}"


def format_count(count: int) -> str:
    """Writes a large count as 500M, 10B or 1.5T."""
    for letter in "TBM":
        unit = _DECIMAL_SUFFIXES[letter.lower()]
        if count >= unit:
            return f"{format_plain(count / unit, 6)}{letter}"
    return f"{count:,}"


def format_duration(seconds: float) -> str:
    """Writes seconds as 45s, 2m05s or 1h30m."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
