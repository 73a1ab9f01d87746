"""Activation checkpointing, and the offload of its checkpoints."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from autotune.spec.data import Candidate, Config, Value
from autotune.spec.facts import ModelFacts
from autotune.training.compat import deepspeed_api, transformers_api
from autotune.training.compat.patching import replace
from autotune.training.layers import hugging_face_part, layers_of
from autotune.training.models.quantized.counting import has_4bit_layers
from autotune.training.patches.patch import ModelPatch


class Checkpointing(ModelPatch):
    """Has every n-th layer recompute its activations. It applies the offload too, which is part of the same call."""

    name = "checkpointing"

    def apply(self, model: torch.nn.Module, knobs: Candidate) -> None:
        every = int(knobs[self.name])
        pretrained = hugging_face_part(model)
        if pretrained and every:
            offloads = OFFLOAD_ACTIVATIONS.is_on(knobs)
            transformers_api.enable_checkpointing(pretrained, every, offloads, _must_be_reentrant(model, knobs))
        elif pretrained and transformers_api.is_checkpointing(pretrained):
            transformers_api.disable_checkpointing(pretrained)
        elif every:
            for layer in layers_of(model)[::every]:
                replace(layer, "forward", functools.partial(checkpoint, layer.forward, use_reentrant=False))

    def read(self, model: torch.nn.Module) -> Value:
        every = _interval(_checkpointed_positions(model), len(layers_of(model)))
        return every if every > 1 else bool(every)

    def details(self, model: torch.nn.Module) -> Config:
        return {"checkpointed_layers": len(_checkpointed_positions(model))}

    def differs(self, knobs: Candidate, surveyed: Candidate) -> bool:
        offload_differs = OFFLOAD_ACTIVATIONS.is_on(knobs) != OFFLOAD_ACTIVATIONS.is_on(surveyed)
        return offload_differs or super().differs(knobs, surveyed)

    def took_effect(self, wanted: Value, live: Value) -> bool:
        return bool(live) == bool(wanted)  # on a shallow model, several intervals give the same layers

    def why_pinned(self, model: torch.nn.Module, surveyed: Value, facts: ModelFacts) -> str | None:
        return None if hugging_face_part(model) else "the model is not a Hugging Face model"


class OffloadActivations(ModelPatch):
    """Reads whether the checkpoints are kept on the host. `Checkpointing` applies it."""

    name = "offload_activations"

    def is_on(self, knobs: Candidate) -> bool:
        """Tells whether a candidate offloads. One without checkpointing lacks this knob."""
        return bool(knobs.get(self.name))

    def read(self, model: torch.nn.Module) -> Value:
        functions = [_checkpoint_function(layer) for layer in layers_of(model)]
        # transformers wraps torch's checkpoint function only to offload.
        return any(getattr(function, "__name__", "") == "checkpoint_func" for function in functions)


def _must_be_reentrant(model: torch.nn.Module, knobs: Candidate) -> bool:
    """A 4-bit layer ties its gathered weight to the graph, which only a reentrant checkpoint does not build."""
    if knobs.get("zero_stage") != 3:
        return False
    has_frozen = not all(parameter.requires_grad for parameter in model.parameters())
    return has_4bit_layers(model) or (has_frozen and not deepspeed_api.can_recompute_frozen_parameters())


def _checkpoint_function(layer: torch.nn.Module) -> Callable[..., Any] | None:
    """Gives the function that checkpoints the layer, whether transformers put it there or we did."""
    function = getattr(layer, "_gradient_checkpointing_func", None)
    if function and getattr(layer, "gradient_checkpointing", False):
        return getattr(function, "func", function)
    if getattr(layer.forward, "func", None) is checkpoint:
        return checkpoint
    return None


def _checkpointed_positions(model: torch.nn.Module) -> list[int]:
    layers = layers_of(model)
    positions = [position for position, layer in enumerate(layers) if _checkpoint_function(layer)]
    pretrained = hugging_face_part(model)
    if not positions and pretrained and transformers_api.is_checkpointing(pretrained):
        return list(range(len(layers)))  # in older models, the stack checkpoints its layers
    return positions


def _interval(positions: list[int], layers: int) -> int:
    """Gives n if the positions are those of every n-th layer, and 0 if there are none."""
    if not positions:
        return 0
    intervals = range(1, layers + 1)
    for every in intervals:
        if positions == list(range(0, layers, every)):
            return every
    # A script may choose its layers freely. The nearest value is the densest that checkpoints no more of them.
    return min(every for every in intervals if math.ceil(layers / every) <= len(positions))


CHECKPOINTING = Checkpointing()
OFFLOAD_ACTIVATIONS = OffloadActivations()
PATCHES = (CHECKPOINTING, OFFLOAD_ACTIVATIONS)
