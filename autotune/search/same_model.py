"""Whether two configs train the same model, judged by their losses on one repeated batch from the same weights."""

from autotune.spec.data import Candidate
from autotune.spec.facts import Precision
from autotune.spec.optimizers import algorithm_of
from autotune.spec.record import Record

# How far rounding may part two loss curves: a share of the reference's fall, and the loss's own resolution.
_TOLERANCES = {"fp32": (0.02, 0.002), "bf16": (0.2, 0.07), "fp16": (0.2, 0.02)}
_FALL_IN_TOLERANCES = 3
# Stages 1 and 2 do the least to a model. In 16 bits, stage 0 rounds differently from all the others.
_STAGES_BY_PLAINNESS = (1, 2, 0, 3)


def update_rule(knobs: Candidate) -> tuple[object, ...]:
    """Only configs for which this is equal can be expected to have the same losses."""
    algorithm, stage = algorithm_of(knobs.get("optimizer")), knobs["zero_stage"]
    if algorithm == "adafactor":  # it factors only whole matrices, and clips the update of each flat shard by itself
        return algorithm, stage == 0, knobs.get("sub_group_size")
    if algorithm == "muon":  # ZeRO clips its update, where stage 0 clips the gradient
        return algorithm, stage == 0
    return (algorithm,)


def plainness(record: Record) -> tuple[object, ...]:
    """Sorts the configs that make the best reference first."""
    knobs = record.knobs
    offloads = sum(knobs.get(name, "none") != "none" for name in ("offload_optimizer", "offload_param"))
    return knobs["compile"], _STAGES_BY_PLAINNESS.index(int(knobs["zero_stage"])), offloads


def can_be_reference(check: Record, precision: Precision) -> bool:
    return check.status == "ok" and _fall(check) > _FALL_IN_TOLERANCES * _TOLERANCES[precision][1]


def disagreement(check: Record, reference: Record, precision: Precision) -> str | None:
    share, resolution = _TOLERANCES[precision]
    apart = max(abs((ours or 0) - (theirs or 0)) for ours, theirs in zip(check.losses, reference.losses, strict=True))
    if apart <= share * _fall(reference) + resolution:
        return None
    return (
        f"on a repeated batch its loss fell by {_fall(check):.3f}, where that of trial {reference.number} fell by "
        f"{_fall(reference):.3f}; the curves are up to {apart:.3f} apart"
    )


def _fall(check: Record) -> float:
    return (check.losses[0] or 0) - (check.losses[-1] or 0)
