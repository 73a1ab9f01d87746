"""Looking into, and reshaping, a batch of any make."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def main_input(batch: Any) -> torch.Tensor | None:
    """`input_ids`, or else the first tensor that has a batch dimension."""
    if isinstance(batch, torch.Tensor):
        return batch if batch.dim() else None
    parts = [batch.get("input_ids"), *batch.values()] if isinstance(batch, Mapping) else batch
    found = map(main_input, parts) if isinstance(parts, list | tuple) else []
    return next((tensor for tensor in found if tensor is not None), None)


def holds_tokens(tensor: torch.Tensor) -> bool:
    return bool(tensor.dim() == 2 and not tensor.is_floating_point())


def stretched(batch: Mapping[str, Any], seq_len: int) -> dict[str, Any]:
    """A batch with `input_ids`, repeated up to `seq_len`."""
    shape = batch["input_ids"].shape
    positions = torch.arange(seq_len, device=batch["input_ids"].device)
    longer = map_tensors(lambda t: t[:, positions % shape[1]] if t.shape[:2] == shape else t, batch)
    if longer.get("position_ids") is not None:
        longer["position_ids"] = positions.expand(shape[0], -1)
    return dict(longer)
