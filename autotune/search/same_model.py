"""Whether two configs train the same model, judged by their losses on one repeated batch from the same weights."""

from typing import NamedTuple

from autotune.knobs.families.model import COMPILE
from autotune.knobs.families.offload import OFFLOADS
from autotune.knobs.families.zero import SUB_GROUP_SIZE, ZERO_STAGE
from autotune.knobs.registry import is_optional
from autotune.spec.data import Candidate
from autotune.spec.facts import Precision
from autotune.spec.optimizers import algorithm_in
from autotune.spec.record import Record


class Tolerance(NamedTuple):
    """How far rounding alone may part two loss curves. benchmarks/false_alarms.py holds healthy configs to it."""

    share_of_fall: float  # of the reference's loss, from its first update to its last
    resolution: float  # of the loss itself


class Plainness(NamedTuple):
    """How much a config does to the model. The least makes the best reference, and sorts first."""

    optional_knobs: int  # that differ from the baseline's
    compiles: bool
    stage_rank: int
    offloads: int


_TOLERANCES = {"fp32": Tolerance(0.02, 0.002), "bf16": Tolerance(0.2, 0.07), "fp16": Tolerance(0.2, 0.02)}
_MIN_FALL_IN_RESOLUTIONS = 3  # a reference that falls less could not be told from a model that learns nothing
# Stages 1 and 2 do the least to a model. In 16 bits, stage 0 rounds differently from all the others.
_STAGES_BY_PLAINNESS = (1, 2, 0, 3)


def update_rule(knobs: Candidate) -> tuple[object, ...]:
    """Gives something that is equal for configs which can be expected to have the same losses."""
    algorithm, is_unsharded = algorithm_in(knobs), ZERO_STAGE.of(knobs) == 0
    if algorithm == "adafactor":  # it factors only whole matrices, and clips the update of each flat shard by itself
        return algorithm, is_unsharded, knobs.get(SUB_GROUP_SIZE.name)
    if algorithm == "muon":  # ZeRO clips its update, where stage 0 clips the gradient
        return algorithm, is_unsharded
    return (algorithm,)


def plainness(knobs: Candidate, baseline: Candidate) -> Plainness:
    """Ranks a config as a reference for others."""
    return Plainness(
        optional_knobs=sum(1 for name, value in knobs.items() if is_optional(name) and value != baseline.get(name)),
        compiles=COMPILE.is_on(knobs),
        stage_rank=_STAGES_BY_PLAINNESS.index(ZERO_STAGE.of(knobs)),
        offloads=sum(1 for offload in OFFLOADS if offload.is_on(knobs)),
    )


def can_be_reference(check: Record, precision: Precision) -> bool:
    """Tells whether a check's loss fell far enough for others to be held to it."""
    return check.status == "ok" and _fall(check) > _MIN_FALL_IN_RESOLUTIONS * _TOLERANCES[precision].resolution


def disagreement(check: Record, reference: Record, precision: Precision) -> str | None:
    """Says how the two loss curves differ, or gives None if rounding explains it."""
    tolerance = _TOLERANCES[precision]
    apart = max(abs((ours or 0) - (theirs or 0)) for ours, theirs in zip(check.losses, reference.losses, strict=True))
    if apart <= tolerance.share_of_fall * _fall(reference) + tolerance.resolution:
        return None
    return (
        f"on a repeated batch its loss fell by {_fall(check):.3f}, where that of trial {reference.number} fell by "
        f"{_fall(reference):.3f}; the curves are up to {apart:.3f} apart"
    )


def _fall(check: Record) -> float:
    return (check.losses[0] or 0) - (check.losses[-1] or 0)
