"""Finds the modules of a Hugging Face model that tensor parallelism can split without changing what it computes.

A block is split only if all of its parameters are accounted for. Any other block stays whole on every rank.
"""

import inspect
from typing import Any

import torch

from autotune.spec.facts import Split
from autotune.training.layers import hugging_face_part, layers_of, shape_of

_ATTENTION: dict[str, Split] = {"q_proj": "column", "k_proj": "column", "v_proj": "column", "o_proj": "row"}
_NORMS_OF_HEADS: dict[str, Split] = {"q_norm": "summed", "k_norm": "summed"}
_KNOWN_BLOCKS: dict[str, list[dict[str, Split]]] = {
    "self_attn": [_ATTENTION, _ATTENTION | _NORMS_OF_HEADS],
    "mlp": [
        {"gate_proj": "column", "up_proj": "column", "down_proj": "row"},
        {"gate_up_proj": "packed", "down_proj": "row"},
    ],
}
_PARTS_OF_PLAIN_LORA = {"base_layer", "lora_A", "lora_B"}


def tensor_splits(model: torch.nn.Module) -> dict[str, Split]:
    """Gives how each module is split, by the end of its name. It is empty for a model that cannot be split."""
    pretrained = hugging_face_part(model)
    if not pretrained or not _is_plain_causal_model(pretrained):
        return {}
    splits: dict[str, Split] = {}
    for name, layouts in _KNOWN_BLOCKS.items():
        if name == "self_attn" and not _counts_its_own_heads(pretrained):
            continue
        blocks = [getattr(layer, name) for layer in layers_of(model) if getattr(layer, name, None) is not None]
        for layout in layouts:
            if blocks and all(_has_layout(block, layout) for block in blocks):
                splits |= {f"{name}.{child}": split for child, split in layout.items()}
    return splits and splits | _vocabulary_splits(pretrained)


def _is_plain_causal_model(pretrained: Any) -> bool:
    """A model with images has a second stack, whose modules have the same names and other heads."""
    config = pretrained.config
    return type(pretrained).__name__.endswith("ForCausalLM") and config.get_text_config() is config


def _counts_its_own_heads(pretrained: Any) -> bool:
    """transformers plans to split the queries only if attention takes the number of heads from their width."""
    plan = getattr(pretrained.config, "base_model_tp_plan", None) or {}
    return plan.get("layers.*.self_attn.q_proj") == "colwise"


def _has_layout(block: Any, layout: dict[str, Split]) -> bool:
    if _parts_with_parameters(block) != set(layout):
        return False
    for name, split in layout.items():
        child = getattr(block, name)
        can_be_split = _is_norm_of_one_head(child, block) if split == "summed" else _is_linear(child)
        if not can_be_split:
            return False
    return True


def _parts_with_parameters(module: torch.nn.Module) -> set[str]:
    return {name.partition(".")[0] for name, _ in module.named_parameters()}


def _is_norm_of_one_head(norm: torch.nn.Module, attention: Any) -> bool:
    return all(shape_of(parameter) == (getattr(attention, "head_dim", None),) for parameter in norm.parameters())


def _is_linear(module: Any) -> bool:
    """Quantized layers are subclasses, and DoRA takes the norm of the whole matrix. Neither can be split."""
    if _parts_with_parameters(module) == _PARTS_OF_PLAIN_LORA:
        module = module.base_layer
    return type(module) is torch.nn.Linear


def _vocabulary_splits(pretrained: Any) -> dict[str, Split]:
    head = getattr(pretrained, "lm_head", None)
    embedding = pretrained.get_input_embeddings()
    if type(head) is not torch.nn.Linear or type(embedding) is not torch.nn.Embedding:
        return {}
    # Frozen ones have no optimizer state to save, and a hook on the embedding would be lost with its module.
    if head.weight is embedding.weight or not embedding.weight.requires_grad:
        return {}
    names_in_forward = inspect.unwrap(type(pretrained).forward).__code__.co_names
    if "out_features" in names_in_forward or "weight" in names_in_forward:  # it may do more than call its head
        return {}
    name = next(name for name, module in pretrained.named_modules() if module is embedding)
    return {"lm_head": "head", name: "embedding"}
