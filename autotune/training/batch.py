"""Looking into, and reshaping, a batch of any make."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """Copies a batch, with `function(tensor)` in the place of each tensor."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        is_named_tuple = hasattr(batch, "_fields")
        return type(batch)(*items) if is_named_tuple else type(batch)(items)
    return batch


def main_input(batch: Any) -> torch.Tensor | None:
    """Gives `input_ids`, or else the first tensor that has a batch dimension."""
    if isinstance(batch, torch.Tensor):
        return batch if batch.dim() else None
    if isinstance(batch, Mapping):
        return main_input([batch.get("input_ids"), *batch.values()])
    if isinstance(batch, list | tuple):
        for part in batch:
            tensor = main_input(part)
            if tensor is not None:
                return tensor
    return None


def by_name(model: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the arguments of a forward pass by their names, or nothing if some have none that we know."""
    if not args:
        return dict(kwargs)
    first_parameter = next(iter(inspect.signature(model.forward).parameters), None)
    return {"input_ids": args[0], **kwargs} if len(args) == 1 and first_parameter == "input_ids" else {}


def holds_tokens(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor looks like a batch of token sequences."""
    return tensor.dim() == 2 and not tensor.is_floating_point()


def loss_of(output: Any) -> torch.Tensor:
    """Gives the model's own loss, or else a language model's on the first tensor that it returns."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and not loss.dim():
        return loss
    logits = main_input(output)
    assert logits is not None
    return logits.float().log_softmax(-1).mean()
