"""The parts of a model that do not train."""

from typing import Any

import torch

from autotune.spec.errors import BadInput, did_you_mean
from autotune.training.layers import hugging_face_part
from autotune.training.models.parts import Part, parameters_of, part_made_of, parts_of


def freeze(model: torch.nn.Module, parts: list[str]) -> None:
    """Keeps the named parts from training. The model has its adapters already, and loses those in these parts."""
    if not parts:
        return
    pretrained = hugging_face_part(model)
    frozen: Part = set().union(*(_part_called(name, pretrained) for name in parts))
    for parameter in parameters_of(frozen):
        parameter.requires_grad_(False)
    _remove_adapters(pretrained, frozen)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput(f"freeze: with {', '.join(parts)} frozen, nothing is left to train. Freeze less.")


def _part_called(name: str, model: Any) -> Part:
    """Gives a part by our word for it, or else all modules whose names end so."""
    known = parts_of(model)
    if name in known:
        return known[name]
    modules = {
        path: module for path, module in model.named_modules() if path and any(True for _ in module.parameters())
    }
    part = part_made_of(*(module for path, module in modules.items() if f".{path}".endswith(f".{name}")))
    if part:
        return part
    hint = did_you_mean(name, [*known, *(path.rpartition(".")[2] for path in modules)])
    outer = [path for path in modules if path.count(".") < 2]
    choices = f"Its parts are {', '.join(known)}. " if known else ""
    raise BadInput(
        f"freeze: this model has no part '{name}'. {hint + ' ' if hint else ''}{choices}"
        f"Any module's name will do, such as {', '.join(outer[:8])}."
    )


def _remove_adapters(model: torch.nn.Module, frozen: Part) -> None:
    """An adapter that does not train would still cost its weights and its activations."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in frozen and hasattr(child, "lora_A"):
                setattr(parent, name, child.base_layer)
