"""Runs torch's operations on shapes alone.

Small tensors keep real values for as long as they depend on nothing large, so that masks, positions
and counters steer the model and the engine as they would in training.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.dryrun import backend, op_shapes
from autotune.dryrun.backend import CPU
from autotune.dryrun.costs import UNINITIALISED
from autotune.dryrun.holders import Holders
from autotune.dryrun.ledger import Ledger
from autotune.dryrun.tally import Tally
from autotune.training.meter import tensors_in

aten = torch.ops.aten
Handler = Callable[[Any, Any, dict[str, Any]], Any]
_ONLY_LOOK_AT_SHAPES = {aten._unsafe_view, aten.is_same_size, aten._has_compatible_shallow_copy_type, aten.set_}


class NeedsData(RuntimeError):
    pass


class ShapesOnly(TorchDispatchMode):
    def __init__(self, is_cuda: bool, ledger: Ledger, holders: Holders, tally: Tally) -> None:
        super().__init__()
        self._is_cuda, self._ledger, self._holders, self._tally = is_cuda, ledger, holders, tally
        self.device = backend.register_device(self.run) if is_cuda else CPU
        self._handlers: dict[Any, Handler] = {}
        self._results: dict[Any, op_shapes.OpResult] = {}
        self._written: dict[Any, list[tuple[int, str]]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's wrapper for that case is slow

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tally.operations += 1
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (handler := self._handlers.get(op)):
            handler = self._handlers[op] = self._choose_handler(op)
        return handler(op, args, kwargs)

    def _choose_handler(self, op: Any) -> Handler:
        special: dict[Any, Handler] = {
            aten._local_scalar_dense.default: self._read,
            aten.equal.default: self._equal,
            aten.lift_fresh.default: self._adopt,
            aten.detach.default: self._detach,
            aten.is_pinned.default: lambda *_: False,
        }
        if op in special:
            return special[op]
        if op.namespace == "c10d":
            return self._collective
        if op in backend.BASIC_VIEWS:
            return self._basic_view
        if op.is_view or op.namespace == "profiler" or op.overloadpacket in _ONLY_LOOK_AT_SHAPES:
            return self._pass
        if torch.Tag.inplace_view in op.tags and op is not aten.resize_.default:
            return self._pass
        arguments = enumerate(op._schema.arguments)
        self._written[op] = [(i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write]
        return self._compute

    def _pass(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _basic_view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs) if args[0].is_meta else op.redispatch(backend.CPU_KERNEL, *args, **kwargs)

    def _detach(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._holders.note_if_gradient(args[0])
        return op(*args)

    def _adopt(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A tensor made from Python data."""
        if args[0].is_cpu and not self._ledger.find(args[0]):
            self._with_values(args[0], CPU)
        return args[0]

    def _read(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._has_values(args[0]):
            return op(self._on_cpu(args[0]))
        # What is read of large tensors is a loss, a norm, or whether anything overflowed.
        return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0

    def _equal(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        return bool(op(*map(self._on_cpu, args))) if all(map(self._has_values, args)) else True

    def _collective(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The other ranks are taken to agree with this one, so a reduction or a broadcast changes no value."""
        self._tally.collective(op, args)
        if not self._is_cuda and "reduce_scatter" in op.__name__:  # gloo reduces a copy
            size = sum(tensor.nbytes for tensor in tensors_in(args[1]))
            self._ledger.release(self._ledger.hold(size, True, "communication_buffers"))
        if not any(word in op.__name__ for word in ("allreduce", "broadcast", "barrier")):
            self._forget_values(args[0])
        work = FakeWork().boxed()
        return (args[0], work) if len(op._schema.returns) == 2 else work

    def _compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        key = (
            op,
            op_shapes.describe(args, tensors),
            tuple(kwargs),
            op_shapes.describe(tuple(kwargs.values()), tensors),
        )
        device = kwargs.get("device") or next((t.device for t in tensors if not t.is_cpu), CPU)
        if device.type == "meta":  # DeepSpeed's placeholders, which take no memory
            return op(*args, **kwargs)
        device = CPU if device.type == "cpu" else self.device
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in self._written[op]]
        if not (known := self._results.get(key)):
            if (torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor) or _is_masking(op, tensors):
                return self._for_real(op, args, kwargs, tensors, device)
            in_place = bool(written) and op.overloadpacket.__name__.endswith("_") and op is not aten.resize_.default
            known = self._results[key] = op_shapes.result_of(op, args, kwargs, in_place)
        self._tally.operation(op, known, tensors, device)
        if (
            known.is_small
            and "out" not in kwargs
            and all(map(self._has_values, tensors))
            and op is not aten.resize_.default
        ):
            return self._for_real(op, args, kwargs, tensors, device)
        if op is aten.resize_.default or "out" in kwargs:
            self._resize(written[0], op, args, kwargs)
        if written:
            self._forget_values(written)
        result = self._build(known.result, tensors, device)
        if self._is_cuda:
            self._use_workspace(op, args, known)
        if op is aten.linalg_vector_norm.default and result.numel() == 1:
            return self._with_values(torch.ones(result.shape, dtype=result.dtype), device)  # DeepSpeed tests it
        return result

    def _use_workspace(self, op: Any, args: Any, known: op_shapes.OpResult) -> None:
        size = known.workspace
        if op is aten.copy_.default and args[0].is_cpu != args[1].is_cpu and args[0].dtype != args[1].dtype:
            # A copy across the bus converts on the device if it is not to block, and else on the host.
            on_device = len(args) > 2 and args[2]
            side = args[0] if args[0].is_cpu == on_device else args[1]
            self._ledger.release(self._ledger.hold(side.nbytes, on_device, "other"))
        if size:
            self._ledger.release(self._ledger.hold(size, True, "activations"))

    def _resize(self, target: torch.Tensor, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if op is aten.resize_.default:
            wanted = torch.empty(args[1], dtype=target.dtype, device="meta")
        elif target.numel() == 0:
            wanted = op(*op_shapes.replace_tensors(args, _to_meta), **op_shapes.replace_tensors(kwargs, _to_meta))
        else:
            return
        storage = target.untyped_storage()
        if wanted.nbytes > storage.nbytes():
            storage = self._new(
                op_shapes.Output(wanted.shape, wanted.stride(), wanted.dtype, wanted.nbytes), target.device
            ).untyped_storage()
        aten.set_.source_Storage_storage_offset.redispatch(
            backend.CPU_KERNEL, target, storage, 0, wanted.shape, wanted.stride()
        )

    def _build(self, described: Any, tensors: list[torch.Tensor], device: torch.device) -> Any:
        if type(described) is op_shapes.Output:
            return self._new(described, device)
        if type(described) is op_shapes.Input:
            return tensors[described.position]
        if isinstance(described, list | tuple):
            return type(described)([self._build(item, tensors, device) for item in described])
        return described

    def _new(self, output: op_shapes.Output, device: torch.device) -> torch.Tensor:
        storage = backend.storage_without_data(output.size, device)
        self._ledger.add(storage, output.size, device == self.device, self._holders.guess(output.shape))
        return backend.tensor_on(storage, output.dtype, output.shape, output.strides)

    def _for_real(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], device: torch.device
    ) -> Any:
        if not all(map(self._has_values, tensors)):
            raise NeedsData(f"the shape that {op.overloadpacket.__name__} returns depends on the data")
        originals = {}

        def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
            originals[id(alias := self._on_cpu(tensor))] = tensor
            return alias

        args, kwargs = op_shapes.replace_tensors(args, on_cpu), op_shapes.replace_tensors(kwargs, on_cpu)
        kwargs |= {key: value for key, value in (("device", CPU), ("pin_memory", False)) if key in kwargs}
        if op is aten._to_copy.default:
            kwargs["non_blocking"] = False
        result = op(*args, **kwargs)
        if op.overloadpacket in UNINITIALISED:
            result.zero_()
        return op_shapes.replace_tensors(
            result,
            lambda tensor: originals[id(tensor)] if id(tensor) in originals else self._with_values(tensor, device),
        )

    def _with_values(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        storage = values = tensor.untyped_storage()
        if device != CPU:
            storage = torch._C._construct_storage_from_data_pointer(values.data_ptr(), device, values.nbytes())
            tensor = backend.tensor_on(storage, tensor.dtype, tensor.shape, tensor.stride())
        entry = self._ledger.add(storage, values.nbytes(), device == self.device, self._holders.guess(tensor.shape))
        entry.has_values, entry.values = True, None if device == CPU else values
        return tensor

    def _has_values(self, tensor: torch.Tensor) -> bool:
        entry = self._ledger.find(tensor)
        return entry.has_values if entry else tensor.is_cpu

    def _forget_values(self, written: Any) -> None:
        for tensor in tensors_in(written):
            if entry := self._ledger.find(tensor):
                entry.has_values = False

    def _on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        entry = None if tensor.is_cpu else self._ledger.find(tensor)
        if not entry:
            return tensor
        return backend.tensor_on(entry.values, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _is_masking(op: Any, tensors: list[torch.Tensor]) -> bool:
    return op is aten.index.Tensor and any(tensor.dtype == torch.bool for tensor in tensors[1:])
