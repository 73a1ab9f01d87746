"""The optimizers that a client passes to DeepSpeed."""

from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

from autotune.spec.base_config import TRAINER_LEARNING_RATE
from autotune.spec.data import Config


def client_optimizer(name: str, parameters: list[Any], options: Config) -> torch.optim.Optimizer:
    # These classes have different defaults, which must not change what is learned.
    options = {"lr": TRAINER_LEARNING_RATE, "weight_decay": 0.0} | options
    if name == "adamw_cpu":
        return DeepSpeedCPUAdam(parameters, **options)
    if name == "adamw_fused":
        return FusedAdam(parameters, **options)
    return torch.optim.AdamW(parameters, fused=True if name == "adamw_torch_fused" else None, **options)


def optimizer_name(optimizer: Any) -> str:
    name = type(optimizer).__name__
    if name in ("Adam", "AdamW"):
        return "adamw_torch_fused" if optimizer.defaults["fused"] else "adamw_torch"
    return {"FusedAdam": "adamw_fused", "DeepSpeedCPUAdam": "adamw_cpu"}.get(name, name)
