"""Why stage 3 holds more of the parameters than a rank's shard, and what frees them.

Stage 3 frees a gathered weight by pointing the parameter away from it. That does nothing while autograd has saved a
view of it. DeepSpeed replaces `linear` for this reason, but stacked experts multiply by a transposed view themselves.
"""

from autotune.knobs.families.checkpointing import CHECKPOINTING
from autotune.knobs.families.expert_parallel import EXPERT_PARALLEL
from autotune.knobs.families.hpz import HPZ_PARTITION_SIZE
from autotune.knobs.families.offload import OFFLOAD_PARAM
from autotune.knobs.families.zero import (
    MAX_REUSE_DISTANCE,
    PARAM_PERSISTENCE_THRESHOLD,
    PREFETCH_BUCKET_SIZE,
    ZERO_STAGE,
)
from autotune.knobs.quantized_weights import stage_3_shards_the_weights
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate
from autotune.spec.setup import Setup
from autotune.spec.units import format_size


def gathered_bytes(estimate: Estimate, setup: Setup) -> int:
    """Gives the bytes of the peak's parameters that stage 3 does not divide among all ranks."""
    if ZERO_STAGE.of(estimate.knobs) != 3:
        return 0
    is_on_the_host = OFFLOAD_PARAM.is_on(estimate.knobs) and not setup.on_cpu
    shard = 0 if is_on_the_host else setup.dims.shard_size(setup.facts.parameters)
    return max(0, estimate.made_of.get("parameters", 0) - shard * setup.value_bytes)


def holds_experts(estimate: Estimate, setup: Setup) -> bool:
    """Tells whether the backward pass keeps the experts gathered."""
    if not setup.facts.expert_blocks or CHECKPOINTING.every(estimate.knobs) == 1:
        return False
    # Weights that are not yet sharded, as a quantized model's at its start, or that never are, look the same.
    if estimate.peak_phase == "start_up" or not stage_3_shards_the_weights(setup):
        return False
    return gathered_bytes(estimate, setup) > _most_that_the_knobs_keep(estimate, setup) * setup.value_bytes


def held_experts(estimate: Estimate, setup: Setup) -> list[str]:
    """Names the cause if the experts are kept gathered. Otherwise it gives no lines."""
    if not holds_experts(estimate, setup):
        return []
    return [
        f"Stage 3 leaves {format_size(gathered_bytes(estimate, setup))} of parameters gathered on every rank, "
        "because the backward pass keeps a view of each layer's experts. "
        "Neither more GPUs nor stage 3's own sizes free those."
    ]


def cures_for_held_experts(estimate: Estimate, setup: Setup) -> list[Candidate]:
    """Gives the knobs with which autograd keeps no such views, or fewer."""
    cures: list[Candidate] = [{CHECKPOINTING.name: True}]
    size = EXPERT_PARALLEL.remedies(estimate.knobs, setup).get("parameters")
    return [*cures, {EXPERT_PARALLEL.name: size}] if size else cures


def _most_that_the_knobs_keep(estimate: Estimate, setup: Setup) -> int:
    """Gives how many gathered parameters the config itself explains."""
    knobs, facts = estimate.knobs, setup.facts
    largest = facts.parameter_sizes[-1]
    if int(knobs.get(PARAM_PERSISTENCE_THRESHOLD.name, 0)) >= largest:
        return 2 * facts.parameters  # all stay gathered, and an update gathers them anew
    kept = int(knobs.get(MAX_REUSE_DISTANCE.name, 0)) + int(knobs.get(PREFETCH_BUCKET_SIZE.name, 0))
    if HPZ_PARTITION_SIZE.is_on(knobs):
        kept += facts.parameters // int(knobs[HPZ_PARTITION_SIZE.name])
    in_use = facts.layer_parameters + largest
    return kept + in_use
