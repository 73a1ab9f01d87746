"""Looks at a model once, and reports plain data."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.workload import Survey
from autotune.training.layers import count_parameters, hugging_face_part, layers_of, size_of, width_of
from autotune.training.optimizers import query_key_sizes
from autotune.training.workloads.hugging_face import model_class_and_config
from autotune.training.workloads.lora import with_adapters
from autotune.worker import calls


@calls.PROBE_MODEL.answered_by
def probe_model(request: calls.ModelRequest) -> ModelFacts:
    """Builds a Hugging Face model without weights, and describes it."""
    try:
        model_class, config = model_class_and_config(request.model)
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
        return facts_of(with_adapters(built, request.lora))


@calls.CAN_REBUILD.answered_by
def can_rebuild(survey: Survey) -> bool:
    """Tells whether dry runs and checks would build the very model of a script's survey."""
    try:
        model_class, _ = model_class_and_config(survey.model)
        rebuilt = probe_model(calls.ModelRequest(model=survey.model, lora=survey.lora))
    except BadInput:
        return False
    return (
        survey.model["architectures"] == [model_class.__name__]
        and rebuilt.parameters == survey.facts.parameters
        and rebuilt.trainable_parameters == survey.facts.trainable_parameters
    )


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
        "can_offload_activations": isinstance(layers[0], GradientCheckpointingLayer),
        "query_key_sizes": query_key_sizes(model),
        "expert_blocks": sorted({type(module).__name__ for module in model.modules() if "experts" in module._modules}),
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
    supported = {"sdpa": model._supports_sdpa, "eager": True, "flash_attention_2": model._supports_flash_attn}
    facts = {
        "max_positions": positions if isinstance(positions, int) and positions > 0 else None,
        "positions_are_learned": any(isinstance(module, torch.nn.Embedding) for module in position_modules),
        "attentions": [name for name, is_supported in supported.items() if is_supported],
        "can_checkpoint": model.supports_gradient_checkpointing,
    }
    if isinstance(heads, int):
        facts["attention_heads"] = heads
        facts["key_value_heads"] = getattr(config, "num_key_value_heads", None) or heads
    return facts
