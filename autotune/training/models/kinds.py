"""What a Hugging Face model is trained to do. It decides the labels of a batch, the loss, and PEFT's task type."""

import enum
import inspect
from typing import Any

import torch

from autotune.training.layers import hugging_face_part


class Kind(enum.Enum):
    """A kind of model, with its objective in words."""

    CAUSAL = "next-token loss"
    SEQ2SEQ = "sequence-to-sequence loss"
    MASKED = "masked-token loss"
    CLASSIFIER = "one label or score a sample"
    TOKEN_CLASSIFIER = "one label a token"
    QUESTION_ANSWERING = "the span of an answer"
    CTC = "CTC loss"
    PAIRED = "contrastive loss of images and texts"
    BARE = "a loss on the pooled output, with no head"


# transformers' lists of classes by model type, without "MODEL_FOR_" and "_MAPPING_NAMES". The first that fits holds.
MAPPINGS = {
    Kind.CAUSAL: ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MULTIMODAL_LM"),
    Kind.SEQ2SEQ: ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"),
    Kind.MASKED: ("MASKED_LM",),
    Kind.CTC: ("CTC",),
    Kind.PAIRED: ("ZERO_SHOT_IMAGE_CLASSIFICATION",),
    Kind.CLASSIFIER: (
        "IMAGE_CLASSIFICATION",
        "VIDEO_CLASSIFICATION",
        "SEQUENCE_CLASSIFICATION",
        "AUDIO_CLASSIFICATION",
    ),
    Kind.TOKEN_CLASSIFIER: ("TOKEN_CLASSIFICATION",),
    Kind.QUESTION_ANSWERING: ("QUESTION_ANSWERING",),
    Kind.BARE: ("",),
}
# How the names of classes end. They tell the kind of one that is in no list, such as a model's own.
_ENDINGS = {
    Kind.CAUSAL: ("CausalLM", "LMHeadModel", "ForConditionalGeneration"),
    Kind.MASKED: ("ForMaskedLM",),
    Kind.CTC: ("ForCTC",),
    Kind.CLASSIFIER: tuple(f"For{what}Classification" for what in ("Sequence", "Image", "Video", "Audio")),
    Kind.TOKEN_CLASSIFIER: ("ForTokenClassification",),
    Kind.QUESTION_ANSWERING: ("ForQuestionAnswering",),
}
# A model that is pretrained as BERT was takes one of these besides its masked tokens.
SENTENCE_LABELS = ("next_sentence_label", "sentence_order_label")


def kind_of(model: torch.nn.Module) -> Kind | None:
    """Gives the kind of a live model, also under PEFT, or None if it is of no kind that we know."""
    pretrained = hugging_face_part(model)
    if not pretrained:
        return None
    arguments = arguments_of(pretrained)
    if "return_loss" in arguments and {"input_ids", "pixel_values"} <= arguments:
        return Kind.PAIRED
    if arguments.intersection(SENTENCE_LABELS):
        return Kind.MASKED
    kind = _stated_kind(pretrained)
    generates = kind is None and "labels" in arguments and pretrained.can_generate()
    if generates or kind in (Kind.CAUSAL, Kind.SEQ2SEQ):
        return Kind.SEQ2SEQ if "decoder_input_ids" in arguments else Kind.CAUSAL
    if kind:
        return kind
    has_head = "labels" in arguments or "For" in type(pretrained).__name__
    return None if has_head else Kind.BARE


def kind_by_name(class_name: str) -> Kind | None:
    """Gives the kind that a class's name states. Any model that generates passes for causal."""
    return next((kind for kind, endings in _ENDINGS.items() if class_name.endswith(endings)), None)


def listed_classes(kind: Kind, model_type: str) -> list[str]:
    """Names transformers' classes of one kind for a model type."""
    from transformers.models.auto import modeling_auto

    names: list[str] = []
    for mapping in MAPPINGS[kind]:
        attribute = f"MODEL_FOR_{mapping}_MAPPING_NAMES" if mapping else "MODEL_MAPPING_NAMES"
        listed = getattr(modeling_auto, attribute, {}).get(model_type, ())
        names += [listed] if isinstance(listed, str) else listed
    return names


def arguments_of(module: Any) -> set[str]:
    """Names the arguments of a module's forward pass."""
    return set(inspect.signature(type(module).forward).parameters)


def _stated_kind(model: Any) -> Kind | None:
    """A script may train a subclass, and a model's own code says which of the auto classes it is for."""
    names = [*(model_class.__name__ for model_class in type(model).__mro__), getattr(model, "_auto_class", None) or ""]
    kinds = (kind_by_name(name) or _kind_by_list(name, model.config.model_type) for name in names)
    return next(filter(None, kinds), None)


def _kind_by_list(class_name: str, model_type: str) -> Kind | None:
    return next((kind for kind in Kind if class_name in listed_classes(kind, model_type)), None)
