"""Adds up the work of a dry run, phase by phase."""

from collections import Counter
from typing import Any

import torch

from autotune.dryrun.op_shapes import OpResult
from autotune.spec.estimate import Work
from autotune.training.meter import tensors_in

aten = torch.ops.aten
_COPIES = (aten.copy_.default, aten._to_copy.default)


class Tally:
    def __init__(self, is_cuda: bool, ranks: int) -> None:
        self._is_cuda, self._ranks = is_cuda, ranks
        self._counts: Counter[str] = Counter()
        self.operations = 0

    def operation(self, op: Any, known: OpResult, tensors: list[torch.Tensor], device: torch.device) -> None:
        counts = self._counts
        if self._is_cuda and op in _COPIES and _crosses_the_bus(op, tensors, device):
            counts["host_transfer_bytes"] += tensors[-1].nbytes
        elif known.flops:
            counts["flops"] += known.flops
            counts["matmul_bytes"] += known.bytes_moved
        else:
            self.traffic(known.bytes_moved, device)

    def traffic(self, size: int, device: torch.device) -> None:
        self._counts["host_bytes" if self._is_cuda and device.type == "cpu" else "bytes_moved"] += size

    def collective(self, op: Any, args: Any) -> None:
        """Counts the bytes that one rank sends in a ring."""
        if self._ranks > 1:
            whole = max(sum(tensor.nbytes for tensor in tensors_in(argument)) for argument in args[:2])
            passes = 2 if "allreduce" in op.__name__ else 1
            self._counts["collectives"] += 1
            self._counts["collective_bytes"] += passes * whole * (self._ranks - 1) // self._ranks

    def take(self) -> Work:
        work = Work(operations=self.operations, **self._counts)
        self.operations, self._counts = 0, Counter()
        return work


def _crosses_the_bus(op: Any, tensors: list[torch.Tensor], device: torch.device) -> bool:
    to_host = tensors[0].is_cpu if op is aten.copy_.default else device.type == "cpu"
    return bool(to_host != tensors[-1].is_cpu)
