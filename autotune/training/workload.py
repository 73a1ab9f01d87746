"""A Hugging Face language model with random weights, and synthetic batches for it."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.integrations import HfDeepSpeedConfig

from autotune.spec.data import Config
from autotune.spec.errors import BadInput, suggest
from autotune.spec.trial import Trial
from autotune.training import learning
from autotune.training.lora import with_adapters

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def model_class_and_config(model: Config) -> tuple[Any, Any]:
    model_type = model["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        known = suggest(model_type, transformers.CONFIG_MAPPING)
        hint = known if known.startswith("Did") else "Models with their own code are not supported."
        raise BadInput(f"transformers {transformers.__version__} has no model_type '{model_type}'. {hint}")
    config = transformers.CONFIG_MAPPING[model_type].from_dict(
        transformers.PreTrainedConfig._decode_special_floats(model)
    )
    config.use_cache = config.get_text_config().use_cache = False
    seq2seq = getattr(config, "is_encoder_decoder", False)
    if seq2seq and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0  # a config of bare dimensions has none, and any token will do
    classes = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if seq2seq else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if type(config) not in classes:
        raise BadInput(f"'{model_type}' is neither a causal nor a sequence-to-sequence language model.")
    model_class = classes[type(config)]
    if not seq2seq and config.get_text_config() is not config and model_class.config_class is not type(config):
        config = config.get_text_config()
    if model.get("tie_word_embeddings") is False and getattr(config, "tie_word_embeddings", False):
        model_class = _with_own_head(model_class)
    return model_class, config


def _with_own_head(model_class: Any) -> Any:
    """transformers ties T5's output head whatever the config says, and unties it only when it loads weights."""
    tied = {key: source for key, source in model_class._tied_weights_keys.items() if not key.startswith("lm_head")}
    return type(
        model_class.__name__, (model_class,), {"_tied_weights_keys": tied, "__module__": model_class.__module__}
    )


class LanguageModelWorkload:
    def __init__(self, trial: Trial, device: str) -> None:
        self._trial, self._device = trial, device

    def build_model(self, ds_config: Config) -> Any:
        trial = self._trial
        model_class, config = model_class_and_config(trial.model)
        if trial.purpose == "check":
            learning.switch_off_randomness(config)
        options = {"attn_implementation": trial.knobs.get("attention"), "dtype": DTYPES[trial.precision]}
        torch.manual_seed(trial.seed)
        if trial.knobs["zero_stage"] != 3:
            with torch.device(self._device):
                return with_adapters(model_class._from_config(config, **options), trial.lora).train()
        # While this object lives, transformers builds models under zero.Init.
        self._sharding = HfDeepSpeedConfig(ds_config)
        return with_adapters(model_class._from_config(config, **options), trial.lora).train()

    def batches(self, model: Any, rank: int) -> Iterator[dict[str, torch.Tensor]]:
        """Random tokens at the full length. Ranks get different ones, so that they route to different experts."""
        trial = self._trial
        generator = torch.Generator().manual_seed(trial.seed * trial.gpus + rank)
        shape = (int(trial.knobs["micro_batch"]), trial.seq_len)
        vocabulary = model.config.get_text_config().vocab_size
        # A check repeats one sequence per rank, so that its loss does not depend on the micro batch.
        repeated = (
            torch.randint(vocabulary, (1, trial.seq_len), generator=generator).repeat(shape[0], 1)
            if trial.purpose == "check"
            else None
        )
        while True:
            tokens = torch.randint(vocabulary, shape, generator=generator) if repeated is None else repeated
            tokens = tokens.to(self._device)
            yield {"input_ids": tokens, "labels": tokens}

    @staticmethod
    def loss(engine: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return engine(**batch).loss
