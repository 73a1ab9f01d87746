"""The parts of a model that do not train."""

import torch


def freeze(model: torch.nn.Module, parts: list[str]) -> None:
    """Keeps the named parts from training. The model has its adapters already."""
