"""The memory of generating text, without the wait: the first step and the last, with a full cache between them."""

import inspect
from typing import Any

import torch

from autotune.training.layers import hugging_face_part


@torch.no_grad()
def rehearse_generation(model: Any, prompt: torch.Tensor, tokens: int) -> None:
    pretrained, token = hugging_face_part(model), prompt[:, :1]
    model.eval()
    if getattr(pretrained.config, "is_encoder_decoder", False):
        first = later = {"encoder_outputs": pretrained.get_encoder()(input_ids=prompt), "decoder_input_ids": token}
    else:
        first, later = {"input_ids": prompt}, {"input_ids": token}
        if "logits_to_keep" in inspect.signature(pretrained.forward).parameters:
            first["logits_to_keep"] = 1
    cache = getattr(model(**first, use_cache=True), "past_key_values", None)
    if cache is not None and tokens > 1:
        for layer in getattr(cache, "self_attention_cache", cache).layers:
            if getattr(layer, "keys", None) is not None:
                layer.update(*(held[:, :, :1].expand(-1, -1, tokens - 2, -1) for held in (layer.keys, layer.values)))
        model(**later, past_key_values=cache, use_cache=True)
    model.train()
