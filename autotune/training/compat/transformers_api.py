"""The parts of transformers that differ among the versions that we run on.

Each function imports transformers itself, because a user's script must be the first to do that.
"""

import inspect
from typing import Any

from autotune.spec.data import Config
from autotune.training.compat.patching import replace

_USUAL_DEVIATION = 0.02  # of transformers' random weights


def checkpointing_name() -> str:
    """Gives the stem of a model's methods for checkpointing, which is also the Trainer's argument for it."""
    from transformers import PreTrainedModel

    is_renamed = hasattr(PreTrainedModel, "activation_checkpointing_enable")
    return "activation_checkpointing" if is_renamed else "gradient_checkpointing"


def checkpointing_options() -> list[str]:
    """Names the parameters of the method that switches checkpointing on."""
    from transformers import PreTrainedModel

    return list(inspect.signature(getattr(PreTrainedModel, f"{checkpointing_name()}_enable")).parameters)


def enable_checkpointing(model: Any, every: int, offload: bool, is_reentrant: bool) -> None:
    """Checkpoints every n-th layer. An option is passed only where it is used, since older versions lack both."""
    options: Config = {}
    if every > 1:
        options["every_n_layers"] = every
    if offload:
        options["offload"] = True
    getattr(model, f"{checkpointing_name()}_enable")({"use_reentrant": is_reentrant}, **options)
    if is_reentrant:  # or a frozen embedding would leave the adapters without gradients
        model.enable_input_require_grads()


def is_checkpointing(model: Any) -> bool:
    """Tells whether any part of a model is checkpointed."""
    return bool(getattr(model, f"is_{checkpointing_name()}"))


def disable_checkpointing(model: Any) -> None:
    """Switches a model's checkpointing off."""
    getattr(model, f"{checkpointing_name()}_disable")()


def dtype_argument() -> str:
    """Names the argument by which a model is built or loaded in a precision."""
    from transformers import PretrainedConfig

    return "dtype" if "dtype" in PretrainedConfig().to_dict() else "torch_dtype"


def decoded(config: Config) -> Config:
    """Turns what later versions write into a config.json for infinity and NaN back into numbers."""
    from transformers import PretrainedConfig

    decode = getattr(PretrainedConfig, "_decode_special_floats", dict)
    return dict(decode(config))


def initialize_every_shard() -> None:
    """In stage 3, early releases of version 5 leave some weights of models like T5 as whatever the memory held."""
    from transformers.integrations import deepspeed

    def initialize(model: Any) -> None:
        for parameter in model.parameters():
            parameter.ds_tensor.data.normal_(std=_USUAL_DEVIATION)
        for module in model.modules():
            # Its own code would read a weight norm's parameters while they are sharded.
            if any(hasattr(part, "parametrizations") for part in (module, *module.children())):
                module._is_hf_initialized = True
        original(model)

    if hasattr(deepspeed, "initialize_weights_zero3"):
        original = replace(deepspeed, "initialize_weights_zero3", initialize)


def supports_flash_attention(model: Any) -> bool:
    """Tells whether a model has code for the flash-attn package."""
    return any(getattr(model, name, False) for name in ("_supports_flash_attn", "_supports_flash_attn_2"))
