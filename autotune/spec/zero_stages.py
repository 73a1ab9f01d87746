"""Which ZeRO stages use which keys of `zero_optimization`.

DeepSpeed accepts every key in every stage. Its engine's `_configure_zero_optimizer` shows which of them it hands to
the optimizer of stages 1 and 2, and which to that of stage 3. Stage 0 has neither.
"""

from autotune.spec.data import Config
from autotune.spec.deepspeed_keys import RENAMED, ZERO

_STAGE_3_PREFIX = "stage3_"
# A key that is not listed counts as used. One is offload_optimizer, which chooses the CPU Adam even in stage 0.
_KEYS_BY_STAGES = {
    (1, 2, 3): ("contiguous_gradients", "overlap_comm", "reduce_bucket_size", "reduce_scatter"),
    (1, 2): (
        "allgather_bucket_size",
        "ignore_unused_parameters",
        "round_robin_gradients",
        "use_multi_rank_bucket_allreduce",
    ),
    (3,): (
        "leaf_module",
        "log_trace_cache_warnings",
        "memory_efficient_linear",
        "offload_param",
        "sub_group_size",
        "zero_hpz_partition_size",
        "zero_quantized_gradients",
        "zero_quantized_nontrainable_weights",
        "zero_quantized_weights",
    ),
    (): ("allgather_partitions",),
}


def stage_of(config: Config) -> int:
    """Gives a config's ZeRO stage."""
    return int(config.get(ZERO, {}).get("stage", 0))


def unused_keys(config: Config) -> list[str]:
    """Names the keys of the config's `zero_optimization` that its stage does not use."""
    stage = stage_of(config)
    return [name for name in config.get(ZERO, {}) if not _is_used(name, stage)]


def _is_used(name: str, stage: int) -> bool:
    name = RENAMED.get(f"{ZERO}.{name}", name).removeprefix(f"{ZERO}.")
    if name.startswith(_STAGE_3_PREFIX):
        return stage == 3
    for stages, names in _KEYS_BY_STAGES.items():
        if name in names:
            return stage in stages
    return True
