"""Whether two configs train the same model, judged by their losses and gradients from the same weights and samples."""

from typing import NamedTuple

from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.families.compile import COMPILE
from autotune.knobs.families.offload import OFFLOADS
from autotune.knobs.families.zero import SUB_GROUP_SIZE, ZERO_STAGE
from autotune.knobs.registry import is_optional, knobs_in, why_not_together
from autotune.knobs.space import Space
from autotune.spec.data import Candidate
from autotune.spec.facts import Precision
from autotune.spec.optimizers import algorithm_in
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.units import format_plain


class Tolerance(NamedTuple):
    """How far rounding alone may part two checks. benchmarks/false_alarms.py holds healthy configs to it."""

    share_of_fall: float  # of the reference's loss, from its first update to its last
    resolution: float  # of the loss itself
    norm_ratio: float  # of the larger gradient norm to the smaller, in the first update


class Plainness(NamedTuple):
    """How much a config does to the model. The least makes the best reference, and sorts first."""

    new_knobs: int
    unfamiliar_knobs: int  # those of them that differ from the baseline's
    compiles: bool
    stage_rank: int
    offloads: int


_TOLERANCES = {
    "fp32": Tolerance(0.02, 0.002, 1.01),
    "bf16": Tolerance(0.2, 0.07, 1.15),
    "fp16": Tolerance(0.2, 0.02, 1.15),
}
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


def new_knobs(knobs: Candidate, baseline: Candidate) -> Candidate:
    """Gives the knobs that a config has on and that came after the first release, each with its plain value.

    These replace parts of the model or of DeepSpeed's usual path, so a config that has one cannot vouch for it.
    """
    plain: Candidate = {}
    for knob in knobs_in(knobs):
        value = baseline.get(knob.name, knob.default) if knob.off_value is None else knob.off_value
        if is_optional(knob.name) and value is not None and knobs[knob.name] != value:
            plain[knob.name] = value
    if knobs.get(COMPILE.name) == "deepcompile":
        plain[COMPILE.name] = False
    return plain


def plain_twin(knobs: Candidate, space: Space, setup: Setup) -> Candidate | None:
    """Gives a config with the same update rule and no new knob, or None if there is none that can run."""
    changes = knobs | new_knobs(knobs, space.baseline) | {MICRO_BATCH.name: 1}
    dims = setup.dims_of(knobs)
    splits_the_weights = dims.tensor > 1 or dims.expert > 1  # then only stage 3 may have room for them
    for stage in dict.fromkeys([3 if splits_the_weights else ZERO_STAGE.of(knobs), ZERO_STAGE.of(knobs)]):
        twin = space.near_baseline_with(changes | {ZERO_STAGE.name: stage})
        twin |= new_knobs(twin, space.baseline)  # another stage has knobs of its own
        if update_rule(twin) == update_rule(knobs) and not why_not_together(twin, setup):
            return twin
    return None


def plainness(knobs: Candidate, baseline: Candidate) -> Plainness:
    """Ranks a config as a reference for others."""
    new = new_knobs(knobs, baseline)
    return Plainness(
        new_knobs=len(new),
        unfamiliar_knobs=sum(1 for name in new if knobs[name] != baseline.get(name)),
        compiles=COMPILE.is_on(knobs),
        stage_rank=_STAGES_BY_PLAINNESS.index(ZERO_STAGE.of(knobs)),
        offloads=sum(1 for offload in OFFLOADS if offload.is_on(knobs)),
    )


def can_be_reference(check: Record, precision: Precision) -> bool:
    """Tells whether a check's loss fell far enough for others to be held to it."""
    return check.status == "ok" and _fall(_losses(check)) > _MIN_FALL_IN_RESOLUTIONS * _TOLERANCES[precision].resolution


def disagreement(check: Record, reference: Record, precision: Precision) -> str | None:
    """Says how the two checks differ, or gives None if rounding explains it."""
    tolerance = _TOLERANCES[precision]
    return _losses_differ(check, reference, tolerance) or _gradients_differ(check, reference, tolerance)


def can_compare_gradients(check: Record, reference: Record) -> bool:
    """Tells whether both checks have a norm of the same gradient. Those of release 0.1.0 have none."""
    return bool(first_norms(check, reference))


def first_norms(check: Record, reference: Record) -> dict[str, tuple[float, float]]:
    """Gives the two checks' norms, by whose gradient they are of. Only in the first update are the weights the same."""
    measured = {
        "its head's gradient": (check.head_gradient_norms, reference.head_gradient_norms),
        "its gradient": (check.gradient_norms, reference.gradient_norms),
    }
    return {
        name: (ours[0], theirs[0])
        for name, (ours, theirs) in measured.items()
        if ours and theirs and ours[0] is not None and theirs[0] is not None
    }


def _gradients_differ(check: Record, reference: Record, tolerance: Tolerance) -> str | None:
    differences = [
        f"{name} has the norm {format_plain(ours, 4)}, "
        f"where that of trial {reference.number} has {format_plain(theirs, 4)}"
        for name, (ours, theirs) in first_norms(check, reference).items()
        if max(ours, theirs) > tolerance.norm_ratio * min(ours, theirs)
    ]
    return f"from the same weights and samples, {', and '.join(differences)}" if differences else None


def _losses_differ(check: Record, reference: Record, tolerance: Tolerance) -> str | None:
    updates = min(len(_losses(check)), len(_losses(reference)))  # a check within a timed launch has fewer
    ours, theirs = _losses(check)[:updates], _losses(reference)[:updates]
    apart = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    if apart <= tolerance.share_of_fall * _fall(theirs) + tolerance.resolution:
        return None
    return (
        f"on a repeated batch its loss fell by {_fall(ours):.3f}, where that of trial {reference.number} fell by "
        f"{_fall(theirs):.3f}; the curves are up to {apart:.3f} apart"
    )


def _losses(check: Record) -> list[float]:
    return [loss or 0 for loss in check.losses[: check.checked_updates]]


def _fall(losses: list[float]) -> float:
    return losses[0] - losses[-1]
