"""Weights in fewer bits."""

import torch

from autotune.spec.task import Modelled


def describe_weights(model: torch.nn.Module) -> Modelled:
    """Names the format of a quantized model's weights."""
    return Modelled()
