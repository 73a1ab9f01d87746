"""Replacements for the parts of DeepSpeed that need compiled code, or that loop over every rank.

Each allocates what its original allocates.
"""

import builtins
import sys
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed import comm
from deepspeed.ops.lion import fused_lion
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.runtime.zero import parameter_offload, partition_parameters, partitioned_param_coordinator, stage3

from autotune.dryrun.optimizers import replace_optional_optimizers
from autotune.dryrun.tally import Tally
from autotune.training import ops

_ADAM_TOUCHES = 7  # it reads a parameter, its gradient and two moments, and writes three of them back
_LION_TOUCHES = 5  # it has one moment


class _Kernels:
    """Any compiled optimizer. Their kernels work in place, so only their traffic is left to count."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def __getattr__(self, name: str) -> Any:
        def kernel(*args: Any) -> int:
            lists = [argument[0] for argument in args if isinstance(argument, list)]
            gradients = lists[0] if lists else [argument for argument in args if torch.is_tensor(argument)][:1]
            touches = _LION_TOUCHES if "lion" in name else _ADAM_TOUCHES
            for gradient in gradients:
                self._tally.traffic(touches * gradient.nbytes, gradient.device)
            return 0

        return kernel


def replace_compiled_ops(tally: Tally) -> None:
    import cpuinfo

    OpBuilder.load = lambda self, verbose=False: _Kernels(tally)
    fused_lion.FusedLionBuilder = lambda: SimpleNamespace(load=lambda: _Kernels(tally))  # a CPU has none to patch
    ops.load_op = lambda builder_name: None
    cpuinfo.get_cpu_info = dict  # CPU Adam asks it, which takes a second
    replace_optional_optimizers(tally)


def remember_parameter_lists() -> None:
    """Stage 3 walks a module's parameters anew in every hook, which is a tenth of a dry run."""
    walk = partitioned_param_coordinator.iter_params
    lists: dict[tuple[Any, bool, int], list[Any]] = {}

    def iter_params(module: Any, recurse: bool = False) -> list[Any]:
        key = (module, recurse, len(getattr(module, "_external_params", ())))
        if key not in lists:
            lists[key] = list(walk(module, recurse))
        return lists[key]

    partitioned_param_coordinator.iter_params = parameter_offload.iter_params = iter_params


def replace_loops_over_ranks() -> None:
    """For rank 0 of stage 3, whose cost would otherwise grow with the number of ranks."""
    stage3.reduce_scatter_coalesced = _reduce_scatter_coalesced
    handle = partition_parameters.AllGatherCoalescedHandle
    original = handle.wait
    handle.wait = lambda self, **options: (original if self.quantization else wait_for_parameters)(self, **options)
    # A nested function cannot be replaced. This one cuts a view for each rank, of which only the first is used now.
    partition_parameters.range = lambda *bounds: builtins.range(
        *((1,) if sys._getframe(1).f_code.co_name == "_all_gather_dtype" else bounds)
    )


def wait_for_parameters(handle: Any, handle_dependency: bool = True) -> None:
    if handle.complete:
        return
    gathered = handle.partitions[0]
    for parameter in handle.params:
        shard = parameter.ds_tensor
        parameter.data = (
            gathered.as_strided(parameter.ds_shape, [0] * len(parameter.ds_shape))
            .clone(memory_format=torch.contiguous_format)
            .to(shard.dtype)
        )
        parameter.ds_status = partition_parameters.ZeroParamStatus.AVAILABLE
    handle.complete = True
    if not handle_dependency and not gathered.is_cpu:
        type(handle).data_buffer.append(gathered)


def _reduce_scatter_coalesced(tensors: list[torch.Tensor], group: Any = None) -> list[torch.Tensor]:
    ranks = comm.get_world_size(group)
    shards = [-(-tensor.numel() // ranks) for tensor in tensors]
    padding = tensors[0].new_empty(sum(shards) * ranks - sum(tensor.numel() for tensor in tensors))
    flat = [tensor.view(-1) for tensor in tensors]
    buffer = flat[0] if len(flat) == 1 and not padding.numel() else torch.cat([*flat, padding])
    ours = buffer.div_(ranks)[: sum(shards)]
    comm.reduce_scatter_fn(ours, buffer, group=group)
    return list(ours.split(shards))
