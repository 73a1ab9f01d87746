"""What each knob's value gains and costs, in words."""

from collections.abc import Sequence

from autotune.knobs.registry import show_value
from autotune.spec.outcome import Effect
from autotune.spec.units import format_size

_MIN_MEMORY_EFFECT = 0.01  # a share of the winner's peak; a smaller difference is not worth a reader's attention


def describe_effects(effects: Sequence[Effect], peak_bytes: int) -> list[str]:
    """Gives a line for each knob with a clear effect on the speed, and one line for all the others."""
    lines = [_describe_clear(effect, peak_bytes) for effect in effects if effect.is_clear]
    unclear = [_describe_unclear(effect, peak_bytes) for effect in effects if not effect.is_clear]
    if unclear:
        lines.append(f"No clear effect on speed: {', '.join(unclear)}")
    return lines


def _describe_clear(effect: Effect, peak_bytes: int) -> str:
    against = show_value(effect.against)
    if not effect.other_fits:
        against += ", which does not fit"
    speed = describe_speed_ratio(effect)
    memory = describe_extra_memory(effect, peak_bytes)
    return f"{effect.knob}={show_value(effect.value)} against {against}: {speed}, {memory} ({effect.basis})"


def _describe_unclear(effect: Effect, peak_bytes: int) -> str:
    """Names the knob and the two values that were compared, with what they do to the memory where that matters."""
    value, against = show_value(effect.value), show_value(effect.against)
    if not effect.other_fits:
        return f"{effect.knob} ({value} fits, and {against} does not)"
    if not _changes_memory(effect, peak_bytes):
        return f"{effect.knob} ({value} against {against})"
    verb = "takes" if effect.basis == "measured" else "should take"
    return f"{effect.knob} ({value} {verb} {describe_extra_memory(effect, peak_bytes)} than {against})"


def describe_speed_ratio(effect: Effect) -> str:
    """Says what a knob's value does to the speed."""
    return f"{effect.speed_ratio:.2f}x the speed"


def describe_extra_memory(effect: Effect, peak_bytes: int) -> str:
    """Says what a knob's value does to the peak."""
    if not _changes_memory(effect, peak_bytes):
        return "the same memory"
    direction = "more" if effect.extra_bytes > 0 else "less"
    return f"{format_size(abs(effect.extra_bytes))} {direction} memory"


def _changes_memory(effect: Effect, peak_bytes: int) -> bool:
    return abs(effect.extra_bytes) >= _MIN_MEMORY_EFFECT * peak_bytes
