"""The parts of DeepSpeed that differ among the versions that we run on."""

import importlib.util
import math
from pathlib import Path

import deepspeed
import hjson
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.utils import clip_grad_norm_
from deepspeed.runtime.zero import partitioned_param_coordinator, stage3
from deepspeed.utils import safe_get_full_grad

from autotune.spec.data import Config

# ZenFlow and SuperOffload keep their gradients elsewhere, and older versions of BF16_Optimizer give wrong ones.
_OPTIMIZERS_WITH_READABLE_GRADIENTS = (
    "DeepSpeedZeroOptimizer",
    "DeepSpeedZeroOptimizer_Stage3",
    "FP16_Optimizer",
    "FP16_UnfusedOptimizer",
)


def has_muon() -> bool:
    """Tells whether DeepSpeed has the Muon optimizer."""
    return importlib.util.find_spec("deepspeed.runtime.zero.muon") is not None


def can_recompute_frozen_parameters() -> bool:
    """Tells whether stage 3 keeps a frozen parameter gathered while a non-reentrant checkpoint needs it."""
    return hasattr(partitioned_param_coordinator, "update_recompute_parameters")


def can_schedule_partial_offload() -> bool:
    """Tells whether stage 3 passes each group's current settings on to the optimizer that stays on the device."""
    return hasattr(stage3.DeepSpeedZeroOptimizer_Stage3, "_sync_backup_optimizer_group")


def set_accumulation(engine: DeepSpeedEngine, micro_steps: int) -> None:
    """Changes the number of micro steps in an update. It must be called between two updates."""
    engine.set_train_batch_size(micro_steps * engine.train_micro_batch_size_per_gpu() * engine.dp_world_size)
    engine.micro_steps = 0  # the boundary is where this count divides


def load_config(path: str) -> Config:
    """Reads a config's file as `deepspeed.initialize` would."""
    if hasattr(deepspeed, "load_ds_config"):
        return dict(deepspeed.load_ds_config(path))
    return dict(hjson.loads(Path(path).read_text(), object_pairs_hook=dict))


def counts_micro_steps(engine: DeepSpeedEngine) -> bool:
    """Tells whether the engine accumulates by itself. Only later versions can be told to update in every step."""
    # Not on the engine, which passes an unknown attribute on to its model.
    return not hasattr(DeepSpeedEngine, "managed_gradient_accumulation") or engine.managed_gradient_accumulation()


def loss_scale(engine: DeepSpeedEngine) -> float | None:
    """Gives the factor on the gradients that wait for the step, or None where torch's own scaler keeps it."""
    optimizer = engine.optimizer
    if vars(engine).get("torch_autocast_z0_gradscaler") or getattr(optimizer, "torch_autocast_gradscaler", None):
        return None
    return float(getattr(optimizer, "loss_scale", None) or getattr(optimizer, "cur_scale", 1))


def norm_that_the_step_will_not_keep(engine: DeepSpeedEngine) -> float | None:
    """Gives the gradient's norm if DeepSpeed does not wrap the optimizer, as in fp32 under stage 0."""
    if engine.optimizer is not engine.basic_optimizer:
        return None
    return float(clip_grad_norm_(engine.module.parameters(), max_norm=math.inf, mpu=engine.mpu))


def norm_of_the_last_step(engine: DeepSpeedEngine, scale: float) -> float | None:
    """Gives the norm by which DeepSpeed clips the gradient. `scale` is the loss scale that the step began with."""
    norm = engine.get_global_grad_norm()
    if norm is None:
        return None
    keeps_the_scale = type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer"
    return float(norm) / scale if keeps_the_scale else float(norm)


def can_read_gradients(engine: DeepSpeedEngine) -> bool:
    """Tells whether `reduced_gradient` works under this engine."""
    optimizer = engine.optimizer
    if optimizer is engine.basic_optimizer:
        return True
    is_on_nvme = getattr(optimizer, "swap_optimizer", False)
    return type(optimizer).__name__ in _OPTIMIZERS_WITH_READABLE_GRADIENTS and not is_on_nvme


def reduced_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Gives a parameter's gradient as the step will use it, in fp32. Every rank must ask at the same point."""
    gradient = safe_get_full_grad(parameter)
    return None if gradient is None else torch.as_tensor(gradient).float()
