"""Runs torch's operations on shapes alone.

Small tensors keep real values for as long as they depend on nothing large, so that masks, positions
and counters steer the model and the engine as they would in training.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.dryrun import backend, op_shapes
from autotune.dryrun.backend import CPU
from autotune.dryrun.categories import Categories
from autotune.dryrun.costs import UNINITIALISED
from autotune.dryrun.ledger import Ledger
from autotune.dryrun.received import KEEP_VALUES, received_values
from autotune.dryrun.tally import Tally
from autotune.training.devices.meter import bytes_in, tensors_in

aten = torch.ops.aten
Handler = Callable[[OpOverload, Any, dict[str, Any]], Any]
_COLOURS = 3
_ONLY_LOOK_AT_SHAPES = {aten._unsafe_view, aten.is_same_size, aten._has_compatible_shallow_copy_type, aten.set_}


class NeedsData(RuntimeError):
    """A model cannot be dry-run, because a shape in it depends on values that a dry run does not have."""


class ShapesOnly(TorchDispatchMode):
    """While entered, this mode answers every operation with tensors of the right shapes, and records what it costs.

    Every operation of a dry run passes through here, so whatever can be decided once for an operation is cached.
    """

    def __init__(self, is_cuda: bool, ledger: Ledger, categories: Categories, tally: Tally) -> None:
        super().__init__()
        self._is_cuda = is_cuda
        self._ledger = ledger
        self._categories = categories
        self._tally = tally
        self._recorder = tally.recorder
        self.device = backend.register_device(self.run) if is_cuda else CPU
        self._handlers: dict[OpOverload, Handler] = {}
        self._results: dict[Any, op_shapes.OpResult] = {}  # by the operation and the shapes of its arguments
        self._written: dict[OpOverload, list[tuple[int, str]]] = {}  # the position and name of each argument it writes
        # Is asked about a large result on the host, and given the operation's inputs. A script's data must stay real.
        self.is_host_data: Callable[[list[torch.Tensor]], bool] = lambda tensors: False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's wrapper for that case is slow

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._recorder.operations += 1
        return self.run(op, args, kwargs or {})

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answers one operation."""
        handler = self._handlers.get(op)
        if handler is None:
            handler = self._handlers[op] = self._choose_handler(op)
        return handler(op, args, kwargs)

    def _choose_handler(self, op: OpOverload) -> Handler:
        self._written[op] = [
            (position, argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        special: dict[OpOverload, Handler] = {
            aten._local_scalar_dense.default: self._read,
            aten.equal.default: self._equal,
            aten.allclose.default: self._equal,
            aten.lift_fresh.default: self._adopt,
            aten.detach.default: self._detach,
            aten.index.Tensor: self._index,
            aten.masked_select.default: self._masked_select,
            aten.eq.Scalar: self._equals_number,
            aten.zeros_like.default: self._zeros_like,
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
        return self._compute

    def _pass(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _basic_view(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if args[0].is_meta:
            return op(*args, **kwargs)
        return op.redispatch(backend.CPU_KERNEL, *args, **kwargs)

    def _detach(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        self._categories.note_if_gradient(args[0])
        self._recorder.operations -= 1  # autograd makes this an operation only under a dispatch mode
        return op(*args)

    def _adopt(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records a tensor that was made from Python data."""
        if args[0].is_cpu and not self._ledger.find(args[0]):
            self._with_values(args[0], CPU)
        return args[0]

    def _read(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        self._wait_for(tensor.device)
        if self.has_values(tensor):
            return op(self._on_cpu(tensor))
        # What is read of large tensors is a loss, a norm, or whether anything overflowed.
        if tensor.is_floating_point():
            return 1.0
        if tensor.dtype == torch.bool:
            return False
        return 0

    def _wait_for(self, device: torch.device) -> None:
        """Records that the host needs a result of this device before it can go on."""
        if device.type == backend.NAME:
            self._recorder.wait_for_stream()

    def _equal(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
        self._wait_for(args[0].device)
        if self._all_have_values(args[:2]):
            return bool(op(*op_shapes.replace_tensors(args, self._on_cpu), **kwargs))
        return True

    def _index(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Turns a mask into positions, if it has values. The result's shape then needs none of the indexed tensor."""
        indices: list[torch.Tensor | None] = []
        for index in args[1]:
            is_known_mask = index is not None and index.dtype == torch.bool and self.has_values(index)
            indices += self._on_cpu(index).nonzero().unbind(1) if is_known_mask else [index]
        return self._compute(op, (args[0], indices), kwargs)

    def _masked_select(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Needs the values of the mask alone."""
        tensor, mask = torch.broadcast_tensors(*args)
        if self.has_values(tensor):
            return self._compute(op, args, kwargs)
        return self._index(aten.index.Tensor, (tensor, [mask]), {})

    def _equals_number(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answers that no pixel is 0. Some models drop the images that are all zeros, which are padding."""
        pixels, number = args
        are_images = pixels.dim() == 4 and pixels.shape[1] == _COLOURS and pixels.is_floating_point()
        if number != 0 or not are_images or pixels.is_meta or self.has_values(pixels):
            return self._compute(op, args, kwargs)
        return self._with_values(torch.zeros(pixels.shape, dtype=torch.bool, device=CPU), pixels.device)

    def _zeros_like(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Gives a new mask its values, which do not depend on those of the tensor that it is shaped like."""
        like = args[0]
        if kwargs.get("dtype") != torch.bool or like.is_meta:
            return self._compute(op, args, kwargs)
        options = {"dtype": torch.bool, "device": kwargs.get("device") or like.device}
        return self.run(aten.zeros.default, (list(like.shape),), options)

    def _collective(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        work = self._tally.collective(op, args)
        if not self._is_cuda and "reduce_scatter" in op.__name__:  # gloo reduces a copy
            self._ledger.hold_briefly(bytes_in(args[1]), on_device=True, category="communication_buffers")
        if not any(word in op.__name__ for word in KEEP_VALUES):
            self._receive(op, args)
        returns_its_output = len(op._schema.returns) == 2
        return (args[0], work) if returns_its_output else work

    def _receive(self, op: OpOverload, args: Any) -> None:
        """Fills a collective's output. Only integers keep their values, for it is counts that decide later shapes."""
        tensors = list(tensors_in(args[:2]))
        are_known_integers = all(not tensor.is_floating_point() and self.has_values(tensor) for tensor in tensors)
        received = []
        if are_known_integers:
            received = received_values(op, op_shapes.replace_tensors(args, self._on_cpu))
        if not received:
            self.forget_values(args[0])
        for output, part in received:
            output.copy_(part.flatten().repeat(output.numel() // max(1, part.numel())).view(output.shape))

    def _compute(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answers any operation that reads or writes data."""
        tensors: list[torch.Tensor] = []  # `describe` fills it
        key = (
            op,
            op_shapes.describe(args, tensors),
            tuple(kwargs),
            op_shapes.describe(tuple(kwargs.values()), tensors),
        )
        device = kwargs.get("device") or _device_of(tensors)
        if device.type == "meta":  # DeepSpeed's placeholders, which take no memory
            return op(*args, **kwargs)
        device = CPU if device.type == "cpu" else self.device
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in self._written[op]]

        known = self._results.get(key)
        if known is None:
            if _shape_depends_on_data(op, tensors):
                self._wait_for(device)
                return self._for_real(op, args, kwargs, tensors, device)
            in_place = bool(written) and op.overloadpacket.__name__.endswith("_") and op is not aten.resize_.default
            known = self._results[key] = op_shapes.result_of(op, args, kwargs, in_place)
        self._tally.operation(op, args, kwargs, known, device)

        may_resize = op is aten.resize_.default or "out" in kwargs
        if may_resize:
            self._resize(written[0], op, args, kwargs)
        elif (known.is_small or (device == CPU and self.is_host_data(tensors))) and self._all_have_values(tensors):
            return self._for_real(op, args, kwargs, tensors, device)
        if written:
            self.forget_values(written)
        result = self._build(known.result, tensors, device)
        if self._is_cuda:
            self._use_workspace(op, args, known)
            if device == CPU and (kwargs.get("pin_memory") or kwargs.get("non_blocking")):
                self._ledger.pin(result)
        if op is aten.linalg_vector_norm.default and result.numel() == 1:
            # DeepSpeed tests whether a norm is finite, so it needs a value.
            return self._with_values(torch.ones(result.shape, dtype=result.dtype), device)
        return result

    def _use_workspace(self, op: OpOverload, args: Any, known: op_shapes.OpResult) -> None:
        if op is aten.copy_.default:
            self._convert_for_copy(*args)
        if known.workspace:
            self._ledger.hold_briefly(known.workspace, on_device=True, category="activations")

    def _convert_for_copy(self, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
        """A copy across the bus changes the dtype on the device if it is not to block, and else on the host."""
        if target.is_cpu == source.is_cpu or target.dtype == source.dtype:
            return
        on_host, on_device = (target, source) if target.is_cpu else (source, target)
        if non_blocking:
            self._ledger.hold_briefly(on_host.nbytes, on_device=True, category="other")
        else:
            self._ledger.hold_briefly(on_device.nbytes, on_device=False, category="other")

    def _resize(self, target: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        """Gives its new shape to a tensor that is resized, or that is an empty `out` argument."""
        if op is aten.resize_.default:
            wanted = torch.empty(args[1], dtype=target.dtype, device="meta")
        elif target.numel() == 0:
            wanted = op(*op_shapes.replace_tensors(args, _to_meta), **op_shapes.replace_tensors(kwargs, _to_meta))
        else:
            return
        storage = target.untyped_storage()
        if wanted.nbytes > storage.nbytes():
            larger = op_shapes.Output(wanted.shape, wanted.stride(), wanted.dtype, wanted.nbytes)
            storage = self._new(larger, target.device).untyped_storage()
        aten.set_.source_Storage_storage_offset.redispatch(
            backend.CPU_KERNEL, target, storage, 0, wanted.shape, wanted.stride()
        )

    def _build(self, described: Any, tensors: list[torch.Tensor], device: torch.device) -> Any:
        """Makes the result that `op_shapes` described, out of new tensors without data and the given ones."""
        if type(described) is op_shapes.Output:
            return self._new(described, device)
        if type(described) is op_shapes.Input:
            return tensors[described.position]
        if isinstance(described, list | tuple):
            return type(described)([self._build(item, tensors, device) for item in described])
        return described

    def _new(self, output: op_shapes.Output, device: torch.device) -> torch.Tensor:
        storage = backend.storage_without_data(output.size, device)
        self._ledger.add(storage, output.size, device == self.device, self._categories.guess(output.shape))
        return backend.tensor_on(storage, output.dtype, output.shape, output.strides)

    def _for_real(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], device: torch.device
    ) -> Any:
        """Computes an operation on the CPU, from the values that its tensors have."""
        if not self._all_have_values(tensors):
            raise NeedsData(f"the shape that {op.overloadpacket.__name__} returns depends on the data")
        originals = {}  # by the identity of their aliases on the CPU

        def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
            alias = self._on_cpu(tensor)
            originals[id(alias)] = tensor
            return alias

        def from_cpu(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            return self._with_values(tensor, device)

        args = op_shapes.replace_tensors(args, to_cpu)
        kwargs = op_shapes.overridden(op_shapes.replace_tensors(kwargs, to_cpu), device=CPU, pin_memory=False)
        if op is aten._to_copy.default:
            kwargs["non_blocking"] = False
        result = op(*args, **kwargs)
        if op.overloadpacket in UNINITIALISED:
            result.zero_()  # so that no dry run depends on what the memory held before
        return op_shapes.replace_tensors(result, from_cpu)

    def _with_values(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Records a real CPU tensor, and gives a tensor on `device` that has its values."""
        storage = values = tensor.untyped_storage()
        if device != CPU:
            storage = backend.storage_at(values.data_ptr(), values.nbytes(), device)
            tensor = backend.tensor_on(storage, tensor.dtype, tensor.shape, tensor.stride())
        entry = self._ledger.add(storage, values.nbytes(), device == self.device, self._categories.guess(tensor.shape))
        entry.has_values = True
        if device != CPU:
            entry.values = values  # the device's storage only points at this memory
        return tensor

    def has_values(self, tensor: torch.Tensor) -> bool:
        """Tells whether a tensor holds real values."""
        entry = self._ledger.find(tensor)
        return entry.has_values if entry else tensor.is_cpu

    def _all_have_values(self, tensors: Iterable[torch.Tensor]) -> bool:
        return all(map(self.has_values, tensors))

    def forget_values(self, written: Any) -> None:
        """Treats these tensors from now on as having no values."""
        for tensor in tensors_in(written):
            entry = self._ledger.find(tensor)
            if entry:
                entry.has_values = False

    def _on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives a CPU tensor that shares the values of one that has them."""
        entry = None if tensor.is_cpu else self._ledger.find(tensor)
        if not entry:
            return tensor
        assert entry.values is not None
        return backend.tensor_on(entry.values, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    """Gives the device of an operation's result. CPU tensors among others, such as scalars, do not decide it."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return CPU


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _shape_depends_on_data(op: OpOverload, tensors: list[torch.Tensor]) -> bool:
    if op is aten.index.Tensor:  # only where an index is a mask
        return any(index.dtype == torch.bool for index in tensors[1:])
    return torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket is not aten._ctc_loss
