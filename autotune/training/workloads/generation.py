"""The memory of generating text, without the wait: the first step and the last, with a full cache between them."""

import inspect
from typing import Any

import torch

from autotune.training.layers import hugging_face_part


@torch.no_grad()
def rehearse_generation(model: torch.nn.Module, batch: dict[str, torch.Tensor], tokens: int) -> None:
    """Allocates what greedy generation of `tokens` tokens would allocate."""
    model.eval()
    first_inputs, later_inputs = _inputs(hugging_face_part(model), batch)
    # The output is not kept, so its logits are freed as they are in generation.
    cache = getattr(model(**first_inputs, use_cache=True), "past_key_values", None)
    if cache is not None and tokens > 1:
        _extend(cache, tokens - 2)  # all but the first and the last, which are really run
        model(**later_inputs, past_key_values=cache, use_cache=True)
    model.train()


def _inputs(pretrained: Any, batch: dict[str, torch.Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives the model's arguments for the first step, and for any later one."""
    first: dict[str, Any] = {name: tensor for name, tensor in batch.items() if name != "labels"}
    token = batch.get("input_ids", batch["labels"])[:, :1]
    if getattr(pretrained.config, "is_encoder_decoder", False):
        if "pixel_values" in first and "input_ids" in first:  # the images may be merged outside the encoder
            first = {"input_ids": first["input_ids"]}
        inputs = {"encoder_outputs": pretrained.get_encoder()(**first), "decoder_input_ids": token}
        return inputs, inputs
    if "logits_to_keep" in inspect.signature(pretrained.forward).parameters:
        first["logits_to_keep"] = 1
    return first, {"input_ids": token}


def _extend(cache: Any, tokens: int) -> None:
    """Adds copies of the first token's keys and values to each layer of a cache."""

    def repeated(states: torch.Tensor) -> torch.Tensor:
        return states[:, :, :1].expand(-1, -1, tokens, -1)

    for layer in getattr(cache, "self_attention_cache", cache).layers:
        if getattr(layer, "keys", None) is not None:
            layer.update(repeated(layer.keys), repeated(layer.values))
