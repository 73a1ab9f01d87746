"""What `Result` does in the user's own training process, such as starting the winner's engine."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator

from autotune.spec.data import Candidate, Config
from autotune.spec.errors import BadInput
from autotune.spec.task import Task
from autotune.spec.units import counted
from autotune.training.compat import ops
from autotune.training.engine import start_engine
from autotune.training.portable.replicas import share_batches
from autotune.training.portable.whole_weights import whole_state_dict

# All that `Result` needs of the workers' side.
__all__ = ["share_batches", "start_user_engine", "warn_of_another_model", "whole_state_dict"]

_LAUNCHER_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def start_user_engine(
    model: torch.nn.Module,
    ds_config: Config,
    knobs: Candidate,
    gpus: int,
    parameters: Iterable[Any] | None,
    optimizer_options: Config,
) -> DeepSpeedEngine:
    """Joins the other ranks, checks that there are as many as were tuned for, and starts the engine."""
    ops.skip_shared_memory_op()
    has_launcher = any(name in os.environ for name in _LAUNCHER_VARIABLES)
    if not dist.is_initialized() and not has_launcher:
        _check_ranks(1, gpus)
        _become_the_only_rank()
    deepspeed.init_distributed()
    _check_ranks(dist.get_world_size(), gpus)
    return start_engine(model.train(), ds_config, knobs, parameters, optimizer_options)


def warn_of_another_model(model: torch.nn.Module, task: Task, tuned_trainable: int) -> None:
    """Warns if the job had quantized or frozen weights and this model has not, for then it may not fit."""
    if task.quantize and not any(getattr(module, "is_quantized", False) for module in model.modules()):
        warnings.warn(f"This config was tuned for {task.quantize} weights, and these are not quantized.", stacklevel=3)
    trainable = sum(getattr(each, "ds_numel", each.numel()) for each in model.parameters() if each.requires_grad)
    if task.freeze and trainable > tuned_trainable:
        warnings.warn(
            f"This config was tuned with {', '.join(task.freeze)} frozen and {tuned_trainable:,} parameters to train. "
            f"This model trains {trainable:,}.",
            stacklevel=3,
        )


def _become_the_only_rank() -> None:
    """In a notebook or a plain `python train.py`, DeepSpeed would go looking for MPI."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    backend = get_accelerator().communication_backend_name()
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _check_ranks(ranks: int, gpus: int) -> None:
    if ranks != gpus:
        raise BadInput(
            f"This config was tuned for {counted(gpus, 'rank')}, and this job has {ranks}. "
            f"Start the script with `torchrun --nproc_per_node {gpus}`, or tune with gpus={ranks}."
        )
