"""Runs part of a model that was built on the `meta` device, to see the shapes that it gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from autotune.training.layers import layers_of

_MAX_REAL_ELEMENTS = 1 << 22
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class RealInputs(TorchFunctionMode):
    """Keeps on the CPU whatever does not come from a weight, because grids and masks decide the shapes."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = (args, kwargs or {})
        leaves = tree_leaves(call)
        has_meta = any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves)
        has_device = any(isinstance(leaf, torch.device) for leaf in leaves)
        if has_meta and not _can_mix_devices(function, args):
            call = tree_map(_to_meta, call)
        elif has_device and not has_meta and function(*call[0], **call[1]).numel() <= _MAX_REAL_ELEMENTS:
            call = tree_map_only(torch.device, lambda _: torch.device("cpu"), call)
        return function(*call[0], **call[1])


def _can_mix_devices(function: Callable[..., Any], args: Any) -> bool:
    return function is torch.Tensor.expand_as or (function in _INDEXING and args[0].is_meta)


def _to_meta(argument: Any) -> Any:
    if isinstance(argument, torch.device):
        return torch.device("meta")
    is_number = not isinstance(argument, torch.Tensor) or argument.dim() == 0
    return argument if is_number else argument.to("meta")


def run_equal_layers_once(model: torch.nn.Module) -> None:
    """Has a layer give the answer of an earlier one like it. Operations on `meta` tensors are slow."""
    answers: dict[Any, Any] = {}

    def remembering(forward: Callable[..., Any], weights: Any) -> Callable[..., Any]:
        def answer(*args: Any, **kwargs: Any) -> Any:
            shapes = tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
            if (weights, shapes) not in answers:
                answers[weights, shapes] = forward(*args, **kwargs)
            return answers[weights, shapes]

        return answer

    for layer in layers_of(model):
        weights = tuple((name, parameter.shape) for name, parameter in layer.named_parameters())
        layer.forward = remembering(layer.forward, weights)
