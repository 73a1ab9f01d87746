"""Remedies in words, and the memory that would do without any."""

import json
import math

from autotune.knobs.registry import describe
from autotune.predict import fit
from autotune.predict.gpu_table import GPUS
from autotune.spec.estimate import Estimate
from autotune.spec.remedy import Remedy
from autotune.spec.setup import Setup
from autotune.spec.units import format_size, parse_size

_SAME_SPEED = 0.01
_NOTABLE_ON_THE_HOST = 0.25  # of the device's memory; a host that takes on less than that is no news


def describe_remedy(remedy: Remedy, setup: Setup) -> str:
    """Says in one line what to change, and what comes of it."""
    return f"{describe_change(remedy)}: {describe_result(remedy, setup)}"


def describe_change(remedy: Remedy) -> str:
    """Writes a change as a user would type it."""
    words = [describe_job_keys(remedy), describe(remedy.knobs)]
    words += [f"{key}={json.dumps(value)}" for key, value in remedy.ds_config.items()]
    text = " ".join(filter(None, words))
    return f"{text}, which changes what is learned" if remedy.changes_training else text


def describe_job_keys(remedy: Remedy) -> str:
    """Writes the keys of the job that a remedy changes, as options."""
    words = []
    for key, value in remedy.job.items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{key.replace('_', '-')} {each}" for each in values]
    return " ".join(words)


def describe_result(remedy: Remedy, setup: Setup, has_verdict: bool = True) -> str:
    """Says what a remedy saves, whether the job then fits, and what it costs."""
    is_as_fast = abs(remedy.speed_ratio - 1) < _SAME_SPEED
    speed = "the same speed" if is_as_fast else f"{remedy.speed_ratio:.2f}x the speed"
    memory = ", ".join([*_savings(remedy, setup), _needs(remedy, setup)])
    text = "; ".join(filter(None, [memory, _verdict(remedy, setup) if has_verdict else "", speed]))
    return f"{text} (a rough figure, scaled up from a few layers)." if remedy.is_rough else f"{text}."


def _savings(remedy: Remedy, setup: Setup) -> list[str]:
    savings = [format_size(remedy.saved_bytes)] if remedy.saved_bytes > 0 else []
    if remedy.saved_host_bytes > 0 and _host_matters(remedy, setup):
        savings.append(f"{format_size(remedy.saved_host_bytes)} on the host")
    return [f"saves {' and '.join(savings)}"] if savings else []


def _needs(remedy: Remedy, setup: Setup) -> str:
    text = f"needs {format_size(remedy.least_memory_bytes)}"
    if _host_matters(remedy, setup):
        text += f" per {setup.device_word} and {format_size(remedy.host_peak_bytes)} on the host"
    return text


def _host_matters(remedy: Remedy, setup: Setup) -> bool:
    larger = remedy.host_peak_bytes + max(0, remedy.saved_host_bytes)
    if setup.host_memory_bytes and larger > fit.TIGHT_SHARE * setup.host_memory_bytes:
        return True
    return not setup.on_cpu and -remedy.saved_host_bytes > _NOTABLE_ON_THE_HOST * remedy.least_memory_bytes


def _verdict(remedy: Remedy, setup: Setup) -> str:
    if remedy.fits is None:
        return ""
    if not remedy.fits:
        return "not enough"
    is_unsure = remedy.is_rough or remedy.caveat or setup.modelled.left_out
    verdict = "may fit" if is_unsure else "should fit"
    return f"{verdict}, but tight" if remedy.tight else verdict


def what_would_do(estimate: Estimate, setup: Setup) -> list[str]:
    """Says how much memory the config needs as it is, for each limit that leaves it no room."""
    lines = []
    if fit.host_load(estimate, setup) > fit.TIGHT_SHARE:
        enough = _enough(estimate.host_peak_bytes, setup.host_memory_bytes or 0, "--host-memory")
        lines.append(f"As it is, it {enough}, for the tensors of each node.")
    needed = fit.least_memory(estimate, setup)
    if setup.memory_bytes and needed > fit.TIGHT_SHARE * setup.memory_bytes:
        lines.append(f"As it is, it {_enough(needed, setup.memory_bytes, '--memory')}.{_a_card_for(needed, setup)}")
    return lines


def _enough(needed: int, limit: int, option: str) -> str:
    roomy = _at_least(needed / fit.TIGHT_SHARE)
    if needed <= limit:
        return f"would have room with {option} {roomy}"
    return f"would fit with {option} {_at_least(needed)}, and have room with {roomy}"


def _at_least(size: float) -> str:
    """Writes a size as one word, rounded up so that it is enough when it is typed in."""
    shown = size
    while parse_size(format_size(shown)) < size:
        shown = math.ceil(shown * 1.0002)
    return format_size(shown).replace(" ", "")


def _a_card_for(needed: int, setup: Setup) -> str:
    """Names the job's own card if only the limit is too low, or else the smallest that has room."""
    if setup.on_cpu:
        return ""
    roomy = needed / fit.TIGHT_SHARE
    if roomy <= setup.card.memory:
        return f" The whole {setup.card.name} has {format_size(setup.card.memory)}."
    for size in (roomy, needed) if needed > (setup.memory_bytes or 0) else (roomy,):
        large_enough = [
            card for card in GPUS.values() if setup.precision in card.hardware().precisions and card.memory >= size
        ]
        if large_enough:
            card = min(large_enough, key=lambda card: card.memory)
            return f" The {card.name} has {format_size(card.memory)}."
    return " No known GPU has that much."
