"""Keeps the form of a script's batch, and makes a batch of that form again. A run's folder gets none of its text."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from autotune.spec.workload import SurveyedBatch, SurveyedTensor
from autotune.training.stretching import media_tokens

_ORDINARY_TOKEN = 3  # the first few are mostly special
_MAX_STEPS = 2000  # masks, positions and grids have few; a tensor with more is data
_MAX_ELEMENTS = 1 << 22


def describe_batch(batch: Mapping[str, Any], model: torch.nn.Module) -> SurveyedBatch:
    """Describes the tensors and the switches among a forward pass's arguments."""
    media = media_tokens(model)
    tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
    return SurveyedBatch(
        tensors={name: _describe(name, tensor, media) for name, tensor in tensors.items()},
        switches={name: value for name, value in batch.items() if isinstance(value, bool)},
    )


def batch_like(batch: SurveyedBatch) -> dict[str, torch.Tensor]:
    """Makes the tensors of a described batch, on the host."""
    return {name: _tensor_like(tensor) for name, tensor in batch.tensors.items()}


def _describe(name: str, tensor: torch.Tensor, media: list[int]) -> SurveyedTensor:
    form = SurveyedTensor(shape=list(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))
    if tensor.is_floating_point() or tensor.numel() > _MAX_ELEMENTS:
        return form
    values = numpy.array(tensor.tolist(), numpy.int64).flatten()
    if name.endswith("input_ids") or (name.endswith("labels") and tensor.dim() > 1):
        values = numpy.where((values < 0) | numpy.isin(values, media), values, _ORDINARY_TOKEN)
    differences = numpy.diff(values, prepend=0).tolist()
    steps = [(step, len(list(same))) for step, same in itertools.groupby(differences)]
    return form.model_copy(update={"steps": steps}) if len(steps) <= _MAX_STEPS else form


def _tensor_like(form: SurveyedTensor) -> torch.Tensor:
    dtype = getattr(torch, form.dtype)
    if not form.steps:
        return torch.ones(form.shape, dtype=dtype)
    steps, counts = zip(*form.steps, strict=True)
    return torch.tensor(numpy.repeat(steps, counts).cumsum().reshape(form.shape).tolist(), dtype=dtype)
