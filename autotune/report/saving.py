"""What to tell a user whose save needs more memory than there is."""

from autotune.predict import fit
from autotune.spec.estimate import Estimate
from autotune.spec.setup import Setup
from autotune.spec.units import format_size

_MIN_GAIN = 0.01  # of the host's peak


def save_warning(estimate: Estimate, setup: Setup) -> str | None:
    """Says so if training should fit and saving should not."""
    if not fit.only_the_save_is_too_large(estimate, setup):
        return None
    if fit.host_load(estimate, setup) > 1:
        needed, limit, where = estimate.host_peak_bytes, setup.host_memory_bytes, "of host memory per node"
    else:
        needed, limit, where = fit.least_memory(estimate, setup), setup.memory_bytes, f"per {setup.device_word}"
    return (
        f"Training should fit, but saving a checkpoint needs {format_size(needed)} {where}, "
        f"and the limit is {format_size(limit or 0)}."
    )


def leaner_saves(estimate: Estimate, setup: Setup) -> list[str]:
    """Gives the way to save that leaves out the step at the host's peak, with the dry run's figure for the rest."""
    steps = estimate.host_save_peak_bytes
    if estimate.host_peak_phase != "save" or steps.keys() != {"weights", "checkpoint"}:
        return []
    if steps["weights"] > steps["checkpoint"]:
        remedy = "Save with the engine's save_checkpoint alone, and make the weights later with its zero_to_fp32.py"
    elif estimate.saver == "trainer":
        remedy = "Save the weights alone, with save_only_model, from which training cannot resume"
    else:
        remedy = "Save the weights alone, without DeepSpeed's checkpoint, from which training cannot resume"
    needed = max(min(steps.values()), estimate.without_save().host_peak_bytes)
    if needed > (1 - _MIN_GAIN) * estimate.host_peak_bytes:
        return []
    is_enough = not setup.host_memory_bytes or needed <= setup.host_memory_bytes
    verdict = "" if is_enough else ", which is still over the limit"
    saved = format_size(estimate.host_peak_bytes - needed)
    return [f"{remedy}: the host then needs {format_size(needed)} per node, {saved} less{verdict}."]
