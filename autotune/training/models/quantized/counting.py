"""Finds the quantized weights of a live model, and counts the parameters that they stand for."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from autotune.training.layers import is_a, size_of

_BITSANDBYTES_PARAMETERS = ("Params4bit", "Int8Params")
_PACKED_DTYPES = (torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)
# The names of FP8's scales end like this. They are registered as parameters, yet are none of the model's.
_SCALES = ("_scale_inv", "activation_scale", "weight_scale")


def is_packed(tensor: torch.Tensor) -> bool:
    """Tells whether a weight holds codes. bitsandbytes may store those in a tensor of any dtype."""
    return type(tensor).__name__ in _BITSANDBYTES_PARAMETERS or tensor.dtype in _PACKED_DTYPES


def is_scale(name: str) -> bool:
    """Tells whether a parameter of this name holds the scales of a quantized weight."""
    return name.endswith(_SCALES)


def quantized_modules(model: torch.nn.Module) -> Iterator[Any]:
    """Yields the modules that hold quantized weights themselves, and not the adapters around them."""
    for module in model.modules():
        is_layer = _matrix_shape(module) or "Expert" in type(module).__name__ or isinstance(module, torch.nn.Embedding)
        has_packed_parameter = is_layer and any(map(is_packed, module.parameters(recurse=False)))
        if has_packed_parameter or "qweight" in module._buffers:
            yield module


def has_4bit_layers(model: torch.nn.Module) -> bool:
    """Tells whether a model has bitsandbytes' layers of four bits."""
    return any(is_a(module, "Linear4bit") for module in model.modules())


def plain_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Gives by name all parameters but those of quantized modules."""
    quantized = {parameter for module in quantized_modules(model) for parameter in module.parameters(recurse=False)}
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in quantized}


def count_unpacked(model: torch.nn.Module) -> int:
    """Counts a model's parameters as they were before it was quantized."""
    stored = sum(map(size_of, model.parameters()))
    return stored + sum(unpacked_size(module) - _stored_size(module) for module in quantized_modules(model))


def unpacked_size(module: Any) -> int:
    """Counts the weights and biases that one quantized module stands for."""
    shape = _matrix_shape(module)
    if shape:
        return math.prod(shape) + (shape[0] if module.bias is not None else 0)
    own = module.named_parameters(recurse=False)
    return sum(size_of(tensor) * _codes_per_element(module, tensor) for name, tensor in own if not is_scale(name))


def _stored_size(module: torch.nn.Module) -> int:
    return sum(map(size_of, module.parameters(recurse=False)))


def _matrix_shape(module: Any) -> tuple[int, int] | None:
    """Gives the outputs and inputs of a linear layer, which AutoGPTQ spells in its own way."""
    for outputs, inputs in (("out_features", "in_features"), ("outfeatures", "infeatures")):
        if hasattr(module, outputs) and hasattr(module, inputs):
            return getattr(module, outputs), getattr(module, inputs)
    return None


def _codes_per_element(module: torch.nn.Module, tensor: torch.Tensor) -> int:
    """The experts of an FP8 checkpoint may have four bits, and then two share a byte."""
    return 2 if type(module).__name__ == "FP8Experts" and tensor.dtype == torch.int8 else 1
