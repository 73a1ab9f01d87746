"""Describes any model as plain data. It does not import transformers, which a user's environment may lack."""

from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.facts import ModelFacts
from autotune.training.compat.transformers_api import supports_flash_attention
from autotune.training.experts import count_experts, expert_blocks, expert_preset
from autotune.training.layers import count_parameters, hugging_face_part, is_a, layers_of, size_of, width_of
from autotune.training.models.fast_kernels import fast_kernels_of
from autotune.training.models.modelled import describe_model
from autotune.training.optimizers import query_key_sizes
from autotune.training.patches.registry import read_refusals
from autotune.training.tensor_splits import tensor_splits


def facts_of(model: torch.nn.Module) -> ModelFacts:
    """Describes any model. One from Hugging Face tells more."""
    layers = layers_of(model) or [model]
    parameters = list(model.parameters())
    facts: Config = {
        "parameters": count_parameters(model),
        "trainable_parameters": sum(size_of(p) for p in parameters if p.requires_grad),
        "parameter_sizes": sorted(set(map(size_of, parameters))),
        "layers": len(layers),
        "layer_parameters": max(map(count_parameters, layers)),
        "hidden_size": width_of(model),
        "max_positions": None,
        "positions_are_learned": False,
        "attentions": [],
        "can_checkpoint": False,
        "can_offload_activations": is_a(layers[0], "GradientCheckpointingLayer"),
        "query_key_sizes": query_key_sizes(model),
        "expert_blocks": sorted({type(block).__name__ for block in expert_blocks(model)}),
        "experts": count_experts(model),
        "expert_preset": expert_preset(model),
        "tensor_splits": tensor_splits(model),
        "has_leaf_modules": any(getattr(module, "_z3_leaf", False) for module in model.modules()),
        "refusals": read_refusals(model),
        "fast_kernels": fast_kernels_of(model),
        "modelled": describe_model(model),
    }
    pretrained = hugging_face_part(model)
    if pretrained:
        facts |= _hugging_face_facts(pretrained)
    return ModelFacts.model_validate(facts)


def _hugging_face_facts(model: Any) -> Config:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    heads = getattr(config, "num_attention_heads", None)
    position_modules = [module for name, module in model.named_modules() if "pos" in name or name.endswith("wpe")]
    supported = {"sdpa": model._supports_sdpa, "eager": True, "flash_attention_2": supports_flash_attention(model)}
    facts = {
        "max_positions": positions if isinstance(positions, int) and positions > 0 else None,
        "positions_are_learned": any(isinstance(module, torch.nn.Embedding) for module in position_modules),
        "attentions": [name for name, is_supported in supported.items() if is_supported],
        "can_checkpoint": model.supports_gradient_checkpointing,
        "vocabulary": getattr(config, "vocab_size", None),
    }
    if isinstance(heads, int):
        facts["attention_heads"] = heads
        facts["key_value_heads"] = getattr(config, "num_key_value_heads", None) or heads
    return facts
