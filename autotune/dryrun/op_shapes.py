"""What an operation would return and cost, found once on `meta` tensors. Layers repeat, so it is seldom found anew."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from autotune.dryrun import costs
from autotune.dryrun.kernels import kernel_of
from autotune.spec.trace import Kernel

# The most elements that a result may have and still be computed for real.
_MAX_SMALL_FLOATS = 1 << 10  # scales and norms, but no activations
_MAX_SMALL_INTEGERS = 1 << 22  # positions and masks, whose values decide what a model does
# A mask that is cast or scaled, as for pooling, still decides shapes.
_KEEP_A_MASK = {torch.ops.aten._to_copy.default, torch.ops.aten.div.Tensor}
_META = torch.device("meta")


class Output(NamedTuple):
    """Stands for a tensor that an operation allocates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int  # of its storage, in bytes


class Input(NamedTuple):
    """Stands for a tensor that an operation was given, and returns."""

    position: int  # among the call's tensors


class OpResult(NamedTuple):
    """Tells what an operation returns and costs, for any arguments of the same shapes."""

    result: Any  # the operation's result, with an `Output` or an `Input` for each tensor
    is_small: bool
    kernel: Kernel
    workspace: int


def describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Gives a key for one argument, without its data. Its tensors are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([describe(item, tensors) for item in value])
    if type(value) is int:
        return value
    return type(value), value  # 1, 1.0 and True are equal, but promote differently


def replace_tensors(value: Any, replace: Callable[[torch.Tensor], Any]) -> Any:
    """Copies an operation's arguments or result, with `replace(tensor)` in the place of each tensor."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)([replace_tensors(item, replace) for item in value])
    if isinstance(value, dict):
        return {key: replace_tensors(item, replace) for key, item in value.items()}
    return value


def overridden(kwargs: dict[str, Any], **overrides: Any) -> dict[str, Any]:
    """Changes those of the keyword arguments that the call has, and adds none."""
    return {key: overrides.get(key, value) for key, value in kwargs.items()}


def result_of(op: OpOverload, args: Any, kwargs: dict[str, Any], in_place: bool) -> OpResult:
    """Runs an operation on `meta` tensors of the same shapes, and describes what it returns and costs."""
    inputs: list[torch.Tensor] = []
    outputs: list[torch.Tensor] = []

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META))
        return inputs[-1]

    def to_shape(tensor: torch.Tensor) -> Output | Input:
        outputs.append(tensor)
        for position, given in enumerate(inputs):
            if tensor is given:
                return Input(position)
        return Output(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())

    args = replace_tensors(args, to_meta)
    kwargs = overridden(replace_tensors(kwargs, to_meta), device=_META, pin_memory=False, generator=None)
    if not in_place:
        result = costs.run_on_meta(op, args, kwargs)
    elif op._schema.returns:
        result = args[0]
    else:
        result = None
    described = replace_tensors(result, to_shape)
    return OpResult(
        result=described,
        is_small=all(_is_small(tensor, op) for tensor in outputs),
        kernel=kernel_of(op, args, inputs, outputs, costs.flops(op, args, kwargs, result)),
        workspace=costs.cuda_workspace(op, args),
    )


def _is_small(tensor: torch.Tensor, op: OpOverload) -> bool:
    may_be_a_mask = not tensor.dtype.is_floating_point or op in _KEEP_A_MASK
    return tensor.numel() <= (_MAX_SMALL_INTEGERS if may_be_a_mask else _MAX_SMALL_FLOATS)
