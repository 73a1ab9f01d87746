"""Starts the winner's engine in the user's own process."""

import os
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from autotune.spec.data import Candidate, Config
from autotune.spec.errors import BadInput
from autotune.training import ops
from autotune.training.engine import start_engine

_LAUNCHER_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def start_user_engine(
    model: Any, ds_config: Config, knobs: Candidate, gpus: int, parameters: Any, optimizer_options: Config
) -> Any:
    ops.skip_shared_memory_op()
    if not dist.is_initialized() and not any(name in os.environ for name in _LAUNCHER_VARIABLES):
        _check_ranks(1, gpus)
        # A notebook or a plain `python train.py`, where DeepSpeed would go looking for MPI.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group(
            get_accelerator().communication_backend_name(), store=dist.HashStore(), rank=0, world_size=1
        )
    deepspeed.init_distributed()
    _check_ranks(dist.get_world_size(), gpus)
    return start_engine(model.train(), ds_config, knobs, parameters, optimizer_options)


def _check_ranks(ranks: int, gpus: int) -> None:
    if ranks != gpus:
        raise BadInput(
            f"This config was tuned for {gpus} ranks, and there are {ranks}. "
            f"Start the script with `torchrun --nproc_per_node {gpus}`, or tune with gpus={ranks}."
        )
