"""Looks at a model once, and reports plain data."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.workload import Lora, Survey
from autotune.training.layers import count_parameters, hugging_face_part, layers_of, size_of, width_of
from autotune.training.lora import with_adapters
from autotune.training.optimizers import query_key_sizes
from autotune.training.workload import model_class_and_config


def probe_model(model: Config, lora: Config | None = None) -> Config:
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
    with torch.device("meta"):
        return facts_of(with_adapters(built, Lora(**lora) if lora else None)).model_dump()


def can_rebuild(given: Config) -> bool:
    """Whether dry runs and checks would build the very model of a script's survey."""
    survey = Survey(**given)
    try:
        name = model_class_and_config(survey.model)[0].__name__
        rebuilt = probe_model(survey.model, given["lora"])
    except BadInput:
        return False
    counts = ("parameters", "trainable_parameters")
    return [name] == survey.model["architectures"] and all(rebuilt[count] == given["facts"][count] for count in counts)


def facts_of(model: Any) -> ModelFacts:
    layers, parameters = layers_of(model) or [model], list(model.parameters())
    shared = {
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
        "can_offload_activations": isinstance(layers[0], GradientCheckpointingLayer),
        "query_key_sizes": query_key_sizes(model),
        "expert_blocks": sorted({type(module).__name__ for module in model.modules() if "experts" in module._modules}),
    }
    pretrained = hugging_face_part(model)
    return ModelFacts.model_validate(shared | (_hugging_face_facts(pretrained) if pretrained else {}))


def _hugging_face_facts(model: Any) -> Config:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    heads = getattr(config, "num_attention_heads", None)
    tables = [module for name, module in model.named_modules() if "pos" in name or name.endswith("wpe")]
    supported = {"sdpa": model._supports_sdpa, "eager": True, "flash_attention_2": model._supports_flash_attn}
    facts = {
        "max_positions": positions if isinstance(positions, int) and positions > 0 else None,
        "positions_are_learned": any(isinstance(module, torch.nn.Embedding) for module in tables),
        "attentions": [name for name, is_supported in supported.items() if is_supported],
        "can_checkpoint": model.supports_gradient_checkpointing,
    }
    if isinstance(heads, int):
        facts |= {"attention_heads": heads, "key_value_heads": getattr(config, "num_key_value_heads", None) or heads}
    return facts
