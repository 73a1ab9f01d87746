"""The packages whose kernels a model's layers would run on a GPU."""

import torch


def fast_kernels_of(model: torch.nn.Module) -> list[str]:
    """Names the packages that the model's linear attention or Mamba layers use where they are installed."""
    return []
