"""The price of a GPU hour as people write it: one price, a list of them, or one for each card's name."""

import re

from autotune.spec import limits
from autotune.spec.errors import BadInput

Prices = float | list[float] | dict[str, float]

_CURRENCY = r"[$€£¥₹]|usd|eur|gbp"
_PRICE = re.compile(
    rf"({_CURRENCY})?\s*(?P<number>\d+\.?\d*(e-?\d+)?)\s*({_CURRENCY})?"
    r"((\s*/\s*|\s+per\s+)(gpu[-/ ]?)?(h|hr|hour))?"
)
# Two whole numbers around the only comma, or a leading zero after any, may well be one number.
_DECIMAL_COMMA = re.compile(r"^[^,.]*\d,\d[^,.=]*$|\d,0\d")


def parse_prices(given: object) -> Prices:
    """Reads 2.49, '$2.49', '2.5,1.4', 'H100=2.5,L40S=0.9', a list or a mapping."""
    if isinstance(given, dict):
        return _by_name(list(given.items()))
    if isinstance(given, list | tuple):
        items = list(given)
    elif isinstance(given, str):
        items = _split(given)
    else:
        items = [given]
    if not items:
        raise BadInput("is empty. Write the price of a GPU hour, like 2.49.")
    if any("=" in str(item) for item in items):
        return _by_name([str(item).partition("=")[::2] for item in items])
    prices = [_parse_price(item) for item in items]
    return prices if len(prices) > 1 else prices[0]


def _split(text: str) -> list[str]:
    if _DECIMAL_COMMA.search(text):
        raise BadInput(
            f"'{text}' has a comma, which could separate decimals, thousands or several prices. "
            "Write a point before any decimals: 2.49 for one price, or 3.0,2.0 for two."
        )
    return [part.strip() for part in text.strip().rstrip(",").split(",")]


def _by_name(pairs: list[tuple[object, object]]) -> dict[str, float]:
    prices = {}
    for typed, price in pairs:
        name = str(typed).strip()
        limits.check_length(name, limits.MAX_NAME_BYTES)
        if price is None or price == "":
            raise BadInput(f"'{name}' is not a GPU with its price. Write H100=2.49, or in a file H100: 2.49.")
        if name in prices:
            raise BadInput(f"'{name}' has two prices. Keep one.")
        prices[name] = _parse_price(price)
    return prices


def _parse_price(value: object) -> float:
    text = str(value).strip().lower()
    limits.check_length(text, limits.MAX_NUMBER_LENGTH)
    if not text or text.startswith("."):
        raise BadInput(
            f"'{value}' does not start with a digit. A shell takes the $2 of $2.49 for a variable, so write 2.49."
        )
    match = _PRICE.fullmatch(text)
    if not match:
        raise BadInput(f"'{value}' is not the price of a GPU hour. Write it like 2.49, with a decimal point.")
    price = float(match["number"])
    if price <= 0:
        raise BadInput(f"'{value}' must be more than zero, like 2.49.")
    limits.check_limit(price, limits.MAX_PRICE, "for a GPU hour")
    return price
