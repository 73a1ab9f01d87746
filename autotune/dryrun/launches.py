"""Turns operations into the kernels that a GPU would run, and into the waiting that goes with them."""

from typing import Any

import torch
from torch._ops import OpOverload

from autotune.dryrun import backend
from autotune.dryrun.collectives import Group, Volume
from autotune.dryrun.ledger import Ledger
from autotune.dryrun.op_shapes import OpResult
from autotune.dryrun.recorder import Recorder
from autotune.dryrun.streams import Handles
from autotune.spec.trace import Event, Kernel, KernelKind
from autotune.training.devices.meter import tensors_in

aten = torch.ops.aten
_TILE = 64  # the side of the blocks that fused kernels multiply


class Launches:
    """Records every launch of a dry run of a GPU."""

    def __init__(self, recorder: Recorder, ledger: Ledger) -> None:
        self._recorder = recorder
        self._ledger = ledger
        self._handles = Handles(recorder)
        self._kernels: dict[object, int] = {}  # their numbers, by what tells them apart
        self._nccl_streams: dict[object, int] = {}  # by the process group

    def operation(self, known: OpResult, device: torch.device) -> None:
        """Launches an operation that stays on one side of the bus."""
        if not known.kernel.size:
            return
        if device.type == "cpu":
            self.traffic(known.kernel.size, device)
            return
        key = id(known)  # the dry device keeps it
        if key not in self._kernels:
            self._kernels[key] = self._recorder.add_kernel(known.kernel)
        self._recorder.launch(self._kernels[key])

    def traffic(self, size: int, device: torch.device) -> None:
        """Launches a kernel that reads and writes this many bytes in order."""
        self._launch("on_host" if device.type == "cpu" else "dense", size)

    def products(self, flops: int, size: int, is_16_bit: bool) -> None:
        """Launches a kernel of many small matrix products, as one tall product of square tiles."""
        key = (flops, size, is_16_bit)
        if key not in self._kernels:
            shape = (flops // (2 * _TILE * _TILE), _TILE, _TILE)
            kernel = Kernel(kind="matmul", size=size, flops=flops, is_16_bit=is_16_bit, shape=shape)
            self._kernels[key] = self._recorder.add_kernel(kernel)
        self._recorder.launch(self._kernels[key])

    def transfer(self, op: OpOverload, args: Any, kwargs: dict[str, Any], known: OpResult) -> None:
        """Launches a copy across the bus. The host waits for it, unless it is asked not to and its side is pinned."""
        if op is aten.copy_.default:
            target, source = args[:2]
            is_non_blocking = len(args) > 2 and args[2]
            is_pinned = self._is_pinned(target if target.is_cpu else source)
            target_bytes = target.nbytes
        else:
            source = args[0]
            is_non_blocking = kwargs.get("non_blocking", False)
            is_pinned = self._is_pinned(source) if source.is_cpu else is_non_blocking  # torch then pins the result
            target_bytes = known.result.size
        host_bytes, device_bytes = (source.nbytes, target_bytes) if source.is_cpu else (target_bytes, source.nbytes)
        if host_bytes != device_bytes:  # torch converts on the device if the copy is not to block, and else on the host
            self._launch("strided" if is_non_blocking else "on_host", host_bytes + device_bytes)
            is_pinned = is_pinned and is_non_blocking
        self._launch("pinned_copy" if is_pinned else "pageable_copy", host_bytes if is_non_blocking else device_bytes)
        if not (is_pinned and is_non_blocking):
            self._recorder.wait_for_stream()

    def collective(self, op: OpOverload, args: Any, process_group: object, group: Group, volume: Volume) -> Any:
        """Launches a collective on its group's own stream, after the current stream's work. Gives its handle."""
        recorder = self._recorder
        if process_group not in self._nccl_streams:
            self._nccl_streams[process_group] = recorder.new_stream()
        stream = self._nccl_streams[process_group]
        recorder.record(Event.WAIT, recorder.mark(recorder.stream), stream)
        recorder.record(Event.LAUNCH, self._collective_kernel(group, volume), stream)
        end = recorder.mark(stream)
        if "barrier" in op.__name__:
            recorder.record(Event.HOST_WAITS, end)
        elif _is_asynchronous(op, args):
            self._hold_inputs(args, stream)
            return self._handles.new(end)
        recorder.record(Event.WAIT, end, recorder.stream)
        return backend.finished_work()

    def _hold_inputs(self, args: Any, stream: int) -> None:
        """Keeps what is being sent from being reused, if its tensor goes before the collective has ended."""
        outputs = [self._ledger.find(tensor) for tensor in tensors_in(args[0])]
        for tensor in tensors_in(args[1]):
            if self._ledger.find(tensor) not in outputs:
                self._ledger.note_use(tensor, stream)

    def _collective_kernel(self, group: Group, volume: Volume) -> int:
        key = (group, volume)
        if key not in self._kernels:
            kernel = Kernel(
                kind="collective",
                size=volume.sent,
                by_network=volume.by_network,
                ranks=group.size,
                ranks_on_this_node=group.on_this_node,
            )
            self._kernels[key] = self._recorder.add_kernel(kernel)
        return self._kernels[key]

    def _launch(self, kind: KernelKind, size: int) -> None:
        key = (kind, size)
        if key not in self._kernels:
            self._kernels[key] = self._recorder.add_kernel(Kernel(kind=kind, size=size))
        self._recorder.launch(self._kernels[key])

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        entry = self._ledger.find(tensor)
        return bool(entry and entry.is_pinned)


def _is_asynchronous(op: OpOverload, args: Any) -> bool:
    """Tells whether the caller will wait for the handle. An older torch has no such argument, and always does."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    return bool(given.get("async_op", True))
