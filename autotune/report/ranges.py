"""A prediction's speed, hours and cost in words, each with its range and without false precision."""

from autotune.spec.prediction import Prediction
from autotune.spec.units import format_count, format_plain, format_rounded

_RANGE_DIGITS = 2
_PRICE_DIGITS = 10


def speed(prediction: Prediction, unit: str = " tokens/s") -> str:
    """Writes the tokens a second, as in '12,300 tokens/s (10,000 to 15,000)'."""
    return f"{likely_speed(prediction)}{unit}{_in_brackets(speed_range(prediction))}"


def likely_speed(prediction: Prediction) -> str:
    """Writes the tokens a second alone. A plan of release 0.1.0 has no range, and keeps the digits that it showed."""
    if not prediction.predicted_step_seconds_range:
        return f"{prediction.predicted_tokens_per_s:,.0f}"
    return format_rounded(prediction.predicted_tokens_per_s)


def speed_range(prediction: Prediction) -> tuple[float, float] | None:
    """Gives the fewest and the most tokens a second to expect."""
    factors = _time_factors(prediction)
    if not factors:
        return None
    return prediction.predicted_tokens_per_s / factors[1], prediction.predicted_tokens_per_s / factors[0]


def with_range(value: float, prediction: Prediction, unit: str = "") -> str:
    """Writes a figure that grows with the step's time, such as hours or a cost."""
    return f"{format_rounded(value)}{unit}{_in_brackets(range_of(value, prediction))}"


def range_of(value: float, prediction: Prediction) -> tuple[float, float] | None:
    """Gives the least and the most to expect of a figure that grows with the step's time."""
    factors = _time_factors(prediction)
    return (value * factors[0], value * factors[1]) if factors else None


def from_to(ends: tuple[float, float]) -> str:
    """Writes a range."""
    return " to ".join(format_rounded(end, _RANGE_DIGITS) for end in ends)


def time_and_cost(prediction: Prediction, tokens: int | None, price: float | None) -> list[str]:
    """Gives a line for the hours and one for the cost, as far as they were asked for."""
    lines = []
    if tokens and prediction.hours and prediction.gpu_hours:
        hours = with_range(prediction.hours, prediction, " hours")
        lines.append(f"{format_count(tokens)} tokens take {hours}, or {format_rounded(prediction.gpu_hours)} GPU hours")
    if price and prediction.cost:
        lines.append(f"they cost {with_range(prediction.cost, prediction)}, at {describe_price(price)}")
    elif price and prediction.cost_per_billion_tokens:
        cost = with_range(prediction.cost_per_billion_tokens, prediction)
        lines.append(f"a billion tokens cost {cost}, at {describe_price(price)}")
    return lines


def describe_price(price: float) -> str:
    """Writes a price with its unit. It is in whatever currency the user meant."""
    return f"{format_price(price)} a GPU hour"


def format_price(price: float) -> str:
    """Writes a price in full, so that a slip in it shows."""
    return format_plain(price, _PRICE_DIGITS)


def _time_factors(prediction: Prediction) -> tuple[float, float] | None:
    if not prediction.predicted_step_seconds_range:
        return None
    shortest, longest = prediction.predicted_step_seconds_range
    return shortest / prediction.predicted_step_seconds, longest / prediction.predicted_step_seconds


def _in_brackets(ends: tuple[float, float] | None) -> str:
    return f" ({from_to(ends)})" if ends else ""
