"""What an operation would return and cost, found once on `meta` tensors. Layers repeat, so it is seldom found anew."""

from typing import Any, NamedTuple

import torch

from autotune.dryrun import costs

_SMALL_FLOATS = 1 << 10
_SMALL_INTEGERS = 1 << 22  # positions and masks, whose values decide what a model does
_META = torch.device("meta")


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int  # of its storage


class Input(NamedTuple):
    position: int  # among the call's tensors


class OpResult(NamedTuple):
    result: Any  # the operation's result, with an `Output` or an `Input` for each tensor
    is_small: bool
    flops: int
    bytes_moved: int
    workspace: int


def describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """A key for one argument, without its data. Its tensors are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([describe(item, tensors) for item in value])
    return value if type(value) is int else (type(value), value)  # 1, 1.0 and True are equal, but promote differently


def replace_tensors(value: Any, replace: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)([replace_tensors(item, replace) for item in value])
    if isinstance(value, dict):
        return {key: replace_tensors(item, replace) for key, item in value.items()}
    return value


def is_small(numel: int, dtype: torch.dtype) -> bool:
    return numel <= (_SMALL_FLOATS if dtype.is_floating_point else _SMALL_INTEGERS)


def result_of(op: Any, args: Any, kwargs: dict[str, Any], in_place: bool) -> OpResult:
    inputs: list[torch.Tensor] = []

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META))
        return inputs[-1]

    args, kwargs = replace_tensors(args, to_meta), replace_tensors(kwargs, to_meta)
    kwargs |= {
        key: value for key, value in (("device", _META), ("pin_memory", False), ("generator", None)) if key in kwargs
    }
    result = (args[0] if op._schema.returns else None) if in_place else costs.run_on_meta(op, args, kwargs)
    outputs: list[torch.Tensor] = []

    def to_shape(tensor: torch.Tensor) -> Output | Input:
        outputs.append(tensor)
        for position, given in enumerate(inputs):
            if tensor is given:
                return Input(position)
        return Output(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())

    described = replace_tensors(result, to_shape)
    return OpResult(
        described,
        all(is_small(tensor.numel(), tensor.dtype) for tensor in outputs),
        costs.flops(op, args, kwargs, result),
        costs.bytes_moved(op, inputs, outputs),
        costs.cuda_workspace(op, args),
    )
