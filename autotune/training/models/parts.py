"""Finds the parts of a Hugging Face model that people speak of, whatever this model calls them."""

from typing import Any

import torch

from autotune.training.layers import is_a
from autotune.training.models.kinds import Kind, arguments_of, kind_of

_VISION_TOWERS = ("vision_tower", "visual", "vision_model", "vision_encoder", "image_tower", "image_encoder", "vpm")
_AUDIO_TOWERS = ("audio_tower", "audio_encoder", "speech_encoder", "audio_model")
_LANGUAGE_MODELS = ("language_model", "text_model", "llm")
_PROJECTORS_IN_A_TOWER = ("merger", "deepstack_merger_list", "vision_adapter")
_HEADS = ("lm_head", "score", "classifier")
AUDIO_INPUTS = ("input_features", "input_values")
IN_WORDS = {
    "vision": "the vision tower",
    "audio": "the audio encoder",
    "projector": "the projector",
    "language": "the language model",
    "encoder": "the encoder",
    "decoder": "the decoder",
    "embeddings": "the embeddings",
}

Part = set[torch.nn.Module]  # its modules, with all that are inside them


def parts_of(model: Any) -> dict[str, Part]:
    """Gives the parts that a model has, by the keys of `IN_WORDS`."""
    tower = vision_tower(model)
    parts = {"vision": part_made_of(tower), "audio": part_made_of(_outermost(model, _AUDIO_TOWERS))}
    if tower is not None:
        parts["vision"] -= part_made_of(*(getattr(tower, name, None) for name in _PROJECTORS_IN_A_TOWER))
    language = _outermost(model, _LANGUAGE_MODELS)
    if any(parts.values()) and language is not None:
        parts["language"] = part_made_of(language, *(getattr(model, name, None) for name in _HEADS))
        parts["projector"] = part_made_of(model).difference(*parts.values())
    if getattr(model.config, "is_encoder_decoder", False):
        parts |= {name: part_made_of(_outermost(model, (name,))) for name in ("encoder", "decoder")}
        if model.main_input_name in AUDIO_INPUTS:
            parts["audio"] = parts["encoder"]
    parts["embeddings"] = part_made_of(token_embedding(model))
    return {name: part for name, part in parts.items() if parameters_of(part)}


def part_made_of(*modules: torch.nn.Module | None) -> Part:
    """Gives the part that these modules make up."""
    return {member for module in modules if module is not None for member in module.modules()}


def parameters_of(part: Part) -> set[torch.nn.Parameter]:
    """Gives the parameters of a part."""
    return {parameter for member in part for parameter in member.parameters(recurse=False)}


def vision_tower(model: Any) -> Any:
    """Gives the module that turns images into features for a model that takes text too, or None."""
    return _outermost(model, _VISION_TOWERS) if "input_ids" in arguments_of(model) else None


def text_part(model: Any) -> Any:
    """Gives the module that `seq_len` is about: the language model beside a tower, or a decoder of speech."""
    names = ("decoder",) if model.main_input_name in AUDIO_INPUTS else _LANGUAGE_MODELS
    part = _outermost(model, names)
    return model if part is None else part


def token_embedding(model: Any) -> torch.nn.Module | None:
    """Gives the embedding of the tokens, or None if the model takes none."""
    for part in (model, text_part(model)):
        try:
            embedding = part.get_input_embeddings()
        except (AttributeError, NotImplementedError):
            continue
        if embedding is not None and any(is_a(module, "Embedding") for module in embedding.modules()):
            return embedding
    return None


def logits_of_a_token(model: Any) -> int | None:
    """Gives the size of the vocabulary, or None if the model computes no logits over it."""
    if kind_of(model) not in (Kind.CAUSAL, Kind.SEQ2SEQ, Kind.MASKED, None):
        return None
    return getattr(model.config.get_text_config(), "vocab_size", None)


def media_of(model: Any) -> list[str]:
    """Names what a model takes besides tokens."""
    takes_images = model.main_input_name == "pixel_values" or vision_tower(model) is not None
    takes_audio = model.main_input_name in AUDIO_INPUTS or _outermost(model, _AUDIO_TOWERS) is not None
    return [name for name, is_taken in (("images", takes_images), ("audio", takes_audio)) if is_taken]


def _outermost(model: torch.nn.Module, names: tuple[str, ...]) -> Any:
    """Gives the module with one of these names that lies least deep, or None."""
    level = [model]
    for _ in range(3):  # a head's model, its body, and a wrapper of that
        children = [named for module in level for named in module.named_children()]
        for name, child in children:
            if name in names:
                return child
        level = [child for _, child in children]
    return None
