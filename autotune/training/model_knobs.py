"""The knobs that are set on the model."""

from typing import Any

from autotune.spec.data import Candidate
from autotune.spec.errors import BadInput


def configure_model(model: Any, knobs: Candidate) -> None:
    model.config.use_cache = False
    if model.config._attn_implementation != knobs["attention"]:
        model.set_attn_implementation(knobs["attention"])
    if model.config._attn_implementation != knobs["attention"]:
        raise BadInput(f"model: cannot switch its attention. Load it with attn_implementation='{knobs['attention']}'.")
    if knobs["checkpointing"]:
        offload = bool(knobs.get("offload_activations"))
        model.activation_checkpointing_enable(every_n_layers=int(knobs["checkpointing"]), offload=offload)
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
