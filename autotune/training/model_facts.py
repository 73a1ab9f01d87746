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
from autotune.training.models.parts import logits_of_a_token, media_of, part_made_of, text_part, vision_tower
from autotune.training.models.quantized.counting import count_unpacked, has_4bit_layers
from autotune.training.optimizers import query_key_sizes
from autotune.training.patches.registry import read_refusals
from autotune.training.tensor_splits import tensor_splits


def facts_of(model: torch.nn.Module) -> ModelFacts:
    """Describes any model. One from Hugging Face tells more."""
    layers = layers_of(model) or [model]
    parameters = list(model.parameters())
    facts: Config = {
        "parameters": count_unpacked(model),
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
        "has_4bit_layers": has_4bit_layers(model),
        "modelled": describe_model(model),
    }
    pretrained = hugging_face_part(model)
    if pretrained:
        facts |= _hugging_face_facts(pretrained)
    return ModelFacts.model_validate(facts)


def _hugging_face_facts(model: Any) -> Config:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    supported = {"sdpa": model._supports_sdpa, "eager": True, "flash_attention_2": supports_flash_attention(model)}
    facts = {
        "attentions": [name for name, is_supported in supported.items() if is_supported],
        "can_checkpoint": model.supports_gradient_checkpointing,
        "vocabulary": logits_of_a_token(model),
        "media": media_of(model),
        **_position_facts(model),
    }
    if isinstance(heads, int):
        facts["attention_heads"] = heads
        facts["key_value_heads"] = getattr(config, "num_key_value_heads", None) or heads
    return facts


def _position_facts(model: Any) -> Config:
    """Looks only at the part that takes the sequence. A tower's positions do not limit it."""
    config, part = model.config.get_text_config(), text_part(model)
    tower = vision_tower(part) if part is model else None
    tables = [
        module
        for name, module in part.named_modules()
        if isinstance(module, torch.nn.Embedding) and ("pos" in name or name.endswith("wpe"))
        if module not in part_made_of(tower)
    ]
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not isinstance(positions, int) or positions <= 0:
        return {"max_positions": None, "positions_are_learned": bool(tables)}
    if tables and tables[0].padding_idx is not None and tables[0].num_embeddings == positions:
        positions -= tables[0].padding_idx + 1  # RoBERTa counts its positions from there
    return {"max_positions": positions, "positions_are_learned": bool(tables)}
