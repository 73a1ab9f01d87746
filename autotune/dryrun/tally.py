"""Adds up the work of a dry run, phase by phase. For a GPU, it also has each piece launched."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload

from autotune.dryrun import backend, collectives
from autotune.dryrun.collectives import Group
from autotune.dryrun.launches import Launches
from autotune.dryrun.ledger import Ledger
from autotune.dryrun.op_shapes import OpResult
from autotune.dryrun.recorder import Recorder
from autotune.spec.dry_run import DryRequest
from autotune.spec.estimate import Work

aten = torch.ops.aten
_COPIES = (aten.copy_.default, aten._to_copy.default)


class Tally:
    """The tally counts one rank's `Work` until it is taken."""

    def __init__(self, request: DryRequest, recorder: Recorder, ledger: Ledger) -> None:
        self.request = request
        self.recorder = recorder
        self._launches = Launches(recorder, ledger) if request.trial.device == "cuda" else None
        self._rank = request.rank
        self._ranks_per_node = request.ranks_per_node
        self._groups: dict[dist.ProcessGroup | None, Group] = {None: Group(size=1, on_this_node=1)}
        self._counts: Counter[str] = Counter()  # by the fields of `Work`
        self._operations_taken = 0
        self.kernels = 0  # the operations so far that moved data

    def operation(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], known: OpResult, device: torch.device
    ) -> None:
        """Counts the cost of an operation whose result goes to `device`."""
        counts, kernel = self._counts, known.kernel
        self.kernels += bool(kernel.size)
        if self._launches and op in _COPIES and _crosses_the_bus(op, args, device):
            counts["host_transfer_bytes"] += _source_of(op, args).nbytes
            self._launches.transfer(op, args, kwargs, known)
            return
        if kernel.flops:
            counts["flops"] += kernel.flops
            counts["matmul_bytes"] += kernel.size
        else:
            self._count_traffic(kernel.size, device)
        if self._launches:
            self._launches.operation(known, device)

    def traffic(self, size: int, device: torch.device) -> None:
        """Counts a kernel of a stand-in, which reads and writes this many bytes in the memory of `device`."""
        self._count_traffic(size, device)
        if self._launches:
            self._launches.traffic(size, device)

    def kernel(self, *moved: torch.Tensor | None, flops: int = 0, on_tensor_cores: bool = True) -> None:
        """Counts a fused kernel of a stand-in, which reads or writes each of these tensors once."""
        tensors = [tensor for tensor in moved if tensor is not None]
        size = sum(tensor.nbytes for tensor in tensors)
        self.recorder.operations += 1
        if flops:
            self.products(flops, size, on_tensor_cores and any(tensor.element_size() == 2 for tensor in tensors))
        else:
            self.traffic(size, tensors[0].device)

    def products(self, flops: int, size: int, is_16_bit: bool) -> None:
        """Counts a kernel of a stand-in that makes many small matrix products, and moves `size` bytes."""
        self._counts["flops"] += flops
        self._counts["matmul_bytes"] += size
        if self._launches:
            self._launches.products(flops, size, is_16_bit)

    def collective(self, op: OpOverload, args: Any) -> Any:
        """Counts the bytes that this rank sends to the others of the collective's group, and gives its handle."""
        process_group = collectives.process_group_in(op, args)
        group = self._group_of(process_group)
        if group.size == 1:
            return backend.finished_work()
        volume = collectives.volume_of(op.overloadpacket.__name__, args, group)
        counts = self._counts
        counts["collectives"] += 1
        counts["collective_bytes"] += volume.sent
        counts["across_nodes_bytes"] += volume.sent if group.spans_nodes else 0
        counts["network_bytes"] += volume.by_network
        if self._launches:
            return self._launches.collective(op, args, process_group, group, volume)
        return backend.finished_work()

    def take(self) -> Work:
        """Gives the work since the last call."""
        work = Work(operations=self.recorder.operations - self._operations_taken, **self._counts)
        self._operations_taken = self.recorder.operations
        self._counts = Counter()
        return work

    def _count_traffic(self, size: int, device: torch.device) -> None:
        is_offloaded = self._launches and device.type == "cpu"
        self._counts["host_bytes" if is_offloaded else "bytes_moved"] += size

    def _group_of(self, process_group: dist.ProcessGroup | None) -> Group:
        if process_group not in self._groups:
            assert process_group is not None
            ranks = dist.get_process_group_ranks(process_group)
            self._groups[process_group] = Group.of(ranks, self._rank, self._ranks_per_node)
        return self._groups[process_group]


def _source_of(op: OpOverload, args: Any) -> torch.Tensor:
    source: torch.Tensor = args[1] if op is aten.copy_.default else args[0]
    return source


def _crosses_the_bus(op: OpOverload, args: Any, device: torch.device) -> bool:
    to_host = args[0].is_cpu if op is aten.copy_.default else device.type == "cpu"
    return bool(_source_of(op, args).is_cpu != to_host)
