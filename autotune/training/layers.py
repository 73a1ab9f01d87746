"""Finds the parts of any model that knobs act on."""

from typing import Any

import torch


def is_a(module: Any, class_name: str) -> bool:
    """By name, because a script may set variables that transformers reads on import, and must import it first."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def hugging_face_part(model: Any) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's. None if there is neither."""
    return next((module for module in model.modules() if is_a(module, "PreTrainedModel")), None)


def shape_of(parameter: Any) -> tuple[int, ...]:
    """Under stage 3 a parameter's own shape is 0."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def size_of(parameter: Any) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def count_parameters(module: Any) -> int:
    return sum(map(size_of, module.parameters()))


def layers_of(model: Any) -> list[Any]:
    """Those that transformers marks, or else the members of the largest stack."""
    marked = [module for module in model.modules() if is_a(module, "GradientCheckpointingLayer")]
    stacks = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList | torch.nn.Sequential)]
    return marked or [layer for layer in max(stacks, key=count_parameters, default=[]) if count_parameters(layer)]


def width_of(model: Any) -> int:
    """The hidden size, or else the shorter side of the largest weight."""
    pretrained = hugging_face_part(model)
    stated = getattr(pretrained.config.get_text_config(), "hidden_size", None) if pretrained else None
    largest = max(model.parameters(), key=size_of, default=torch.empty(1))
    return stated or min(shape_of(largest)[:2], default=1)
