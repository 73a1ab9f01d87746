"""Reads the knobs back from the objects that act on them, as proof that they arrived."""

from typing import Any

from autotune.spec.data import Config
from autotune.training.model_knobs import read_model_knobs
from autotune.training.optimizers import optimizer_name


def read_live(engine: Any) -> Config:
    return {
        "micro_batch": engine.train_micro_batch_size_per_gpu(),
        "accumulation": engine.gradient_accumulation_steps(),
        **read_model_knobs(engine.module),
        "optimizer": optimizer_name(engine.basic_optimizer),
        **_zero_settings(engine),
    }


def _zero_settings(engine: Any) -> Config:
    zero = engine.optimizer
    if not hasattr(zero, "reduce_bucket_size"):
        return {"zero_stage": int(engine.zero_optimization_stage())}
    shared = {
        "reduce_bucket_size": zero.reduce_bucket_size,
        "overlap_comm": getattr(zero, "overlap_comm", engine.zero_overlap_comm()),
    }
    if not hasattr(zero, "parameter_offload"):
        return shared | {
            "zero_stage": 2 if zero.partition_gradients else 1,
            "allgather_bucket_size": zero.allgather_bucket_size,
            "offload_optimizer": "cpu" if zero.cpu_offload else "none",
        }
    coordinator = zero.parameter_offload.get_param_coordinator()
    return shared | {
        "zero_stage": 3,
        "prefetch_bucket_size": coordinator._PartitionedParameterCoordinator__prefetch_bucket_sz,
        "max_live_parameters": coordinator._PartitionedParameterCoordinator__max_n_available_params,
        "max_reuse_distance": coordinator._PartitionedParameterCoordinator__max_reuse_dist_in_numel,
        "param_persistence_threshold": zero.parameter_offload.param_numel_persistence_threshold,
        "persistent_parameters": sum(parameter.ds_numel for parameter in zero.persistent_parameters),
        "leaf_modules": sum(getattr(module, "_z3_leaf", False) for module in engine.module.modules()),
        "sub_group_size": zero.sub_group_size,
        "sub_groups": len(zero.fp16_groups),
        "offload_optimizer": "nvme" if zero.swap_optimizer else "cpu" if zero.offload_optimizer else "none",
        "offload_param": "nvme" if zero.params_in_nvme_and_cpu else "cpu" if zero.offload_param else "none",
    }
