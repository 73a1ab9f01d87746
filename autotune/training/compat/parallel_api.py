"""What the installed DeepSpeed has of tensor and expert parallelism."""

import importlib
from typing import Any


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def can_split_by_patterns() -> bool:
    """Tells whether AutoTP follows all of the config that we write. An older one ignores some of it without a word."""
    pattern = _find("deepspeed.module_inject.autotp_config", "TPLayerSpec")
    section = _find("deepspeed.runtime.tensor_parallel.config", "TPTrainingConfig")
    return hasattr(pattern, "grad_allreduce") and "vocab_parallel_embedding" in section.model_fields


def has_tp_model_init() -> bool:
    """Tells whether a script can ask for AutoTP by a call, which it cannot in DeepSpeed 0.16.0."""
    return _find("deepspeed", "tp_model_init") is not None


def can_spread_experts() -> bool:
    """Tells whether DeepSpeed has AutoEP, and gives the new experts to an optimizer that was made before them."""
    return _find("deepspeed.module_inject.auto_ep_layer", "ReplacementSourceMap") is not None


def expert_preset(model_type: str) -> str | None:
    """Names AutoEP's preset for a type of model, if it has one."""
    find_preset = _find("deepspeed.module_inject.auto_ep_presets.registry", "preset_name_for_hf_model_type")
    return find_preset(model_type) if find_preset else None
