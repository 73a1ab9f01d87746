"""The knobs that are set on the model: setting them, and reading them back."""

import functools
from typing import Any

from torch.utils.checkpoint import checkpoint

from autotune.spec.data import Candidate, Config
from autotune.spec.errors import BadInput
from autotune.training.layers import hugging_face_part, layers_of


def configure_model(model: Any, knobs: Candidate) -> None:
    if pretrained := hugging_face_part(model):
        pretrained.config.use_cache = False
    if "attention" in knobs:
        set_attention(model, str(knobs["attention"]))
    set_checkpointing(model, knobs)


def set_attention(model: Any, attention: str) -> None:
    if not (pretrained := hugging_face_part(model)):
        raise BadInput("model: is not a Hugging Face model, as the one that was tuned is.")
    if pretrained.config._attn_implementation != attention:
        pretrained.set_attn_implementation(attention)
    if pretrained.config._attn_implementation != attention:
        raise BadInput(f"model: cannot switch its attention. Load it with attn_implementation='{attention}'.")


def set_checkpointing(model: Any, knobs: Candidate) -> None:
    every, pretrained = int(knobs["checkpointing"]), hugging_face_part(model)
    if not pretrained:
        for layer in layers_of(model)[::every] if every else []:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    elif every:
        pretrained.activation_checkpointing_enable(every_n_layers=every, offload=bool(knobs.get("offload_activations")))
    elif pretrained.is_activation_checkpointing:
        pretrained.activation_checkpointing_disable()


def read_model_knobs(model: Any) -> Config:
    functions = list(filter(None, map(_checkpoint_function, layers_of(model))))
    live = {
        "checkpointed_layers": len(functions),
        # transformers wraps torch's checkpoint function only to offload.
        "offload_activations": any(getattr(function, "__name__", "") == "checkpoint_func" for function in functions),
        "compile": any(
            module._compiled_call_impl is not None or hasattr(module, "_orig_mod") for module in model.modules()
        ),
    }
    if pretrained := hugging_face_part(model):
        live["attention"] = pretrained.config._attn_implementation
    return live


def _checkpoint_function(layer: Any) -> Any:
    if getattr(layer, "gradient_checkpointing", False) and hasattr(layer, "_gradient_checkpointing_func"):
        return getattr(layer._gradient_checkpointing_func, "func", layer._gradient_checkpointing_func)
    return checkpoint if getattr(layer.forward, "func", None) is checkpoint else None
