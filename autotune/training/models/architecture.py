"""Chooses the class of a model."""

from typing import Any

import transformers

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.task import Task
from autotune.training.models.config import read_config


def model_class_and_config(model: Config, task: Task | None = None) -> tuple[Any, Any]:
    """Gives the class of language model for the contents of a config.json, and the config to build it from."""
    config = read_config(model, task)
    is_seq2seq = getattr(config, "is_encoder_decoder", False)
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_seq2seq:
        classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = 0  # a config of bare dimensions has none, and any token will do
    if type(config) not in classes:
        raise BadInput(f"'{model['model_type']}' is neither a causal nor a sequence-to-sequence language model.")
    model_class = classes[type(config)]
    if not is_seq2seq and model_class.config_class is not type(config):
        config = config.get_text_config()  # the class is only the language part of a larger model
    if model.get("tie_word_embeddings") is False and getattr(config, "tie_word_embeddings", False):
        model_class = _with_own_head(model_class)
    return model_class, config


def _with_own_head(model_class: Any) -> Any:
    """transformers ties T5's output head whatever the config says, and unties it only when it loads weights."""
    tied = {key: source for key, source in model_class._tied_weights_keys.items() if not key.startswith("lm_head")}
    attributes = {"_tied_weights_keys": tied, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), attributes)
