"""Looks at a model once, and reports plain data."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.training.workload import model_class_and_config


def probe_model(model: Config) -> Config:
    try:
        model_class, config = model_class_and_config(model)
        with torch.device("meta"):
            built = model_class._from_config(config)
    except BadInput as error:
        raise BadInput(f"model: {error}") from None
    except Exception as error:
        cause = " ".join(str(error).split())
        raise BadInput(
            f"model: transformers cannot build it from this config. {type(error).__name__}: {cause}"
        ) from None
    return _facts(built).model_dump()


def _facts(model: Any) -> ModelFacts:
    config = model.config.get_text_config()
    layers = _layers(model)
    positions = getattr(config, "max_position_embeddings", None)
    heads = getattr(config, "num_attention_heads", None)
    tables = [module for name, module in model.named_modules() if "pos" in name or name.endswith("wpe")]
    supported = {"sdpa": model._supports_sdpa, "eager": True, "flash_attention_2": model._supports_flash_attn}
    return ModelFacts(
        parameters=_count(model),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        parameter_sizes=sorted({p.numel() for p in model.parameters()}),
        layers=len(layers),
        layer_parameters=max(map(_count, layers)),
        hidden_size=getattr(config, "hidden_size", None) or model.get_input_embeddings().embedding_dim,
        max_positions=positions if isinstance(positions, int) and positions > 0 else None,
        positions_are_learned=any(isinstance(module, torch.nn.Embedding) for module in tables),
        attentions=[name for name, is_supported in supported.items() if is_supported],
        can_checkpoint=model.supports_gradient_checkpointing,
        can_offload_activations=isinstance(layers[0], GradientCheckpointingLayer),
        attention_heads=heads,
        key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
        expert_blocks=sorted({type(module).__name__ for module in model.modules() if "experts" in module._modules}),
    )


def _count(module: Any) -> int:
    return sum(p.numel() for p in module.parameters())


def _layers(model: Any) -> list[Any]:
    marked = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module)]
    return marked or list(max(stacks, key=_count, default=[model]))
