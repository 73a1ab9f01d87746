"""A Hugging Face language model with random weights, and synthetic batches for it."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from transformers.integrations import HfDeepSpeedConfig

from autotune.spec.data import Config
from autotune.training import learning
from autotune.training.compat.transformers_api import dtype_argument, initialize_every_shard
from autotune.training.models.architecture import model_class_and_config
from autotune.training.models.building import for_training, new_model
from autotune.training.patches.attention import ATTENTION
from autotune.training.workloads.loop import LoopWorkload


class HuggingFaceWorkload(LoopWorkload):
    """Trains a language model that is built from its config alone, on random tokens at the full length."""

    def build_model(self, ds_config: Config) -> torch.nn.Module:
        model_class, config = model_class_and_config(self._trial.model, self._trial.task)
        if self._trial.is_check:
            learning.switch_off_randomness(config)
        torch.manual_seed(self._trial.seed)
        if self._trial.zero_stage == 3:
            # While this object lives, transformers builds models under zero.Init.
            self._sharding = HfDeepSpeedConfig(ds_config)
            initialize_every_shard()
            return self._build(model_class, config)
        with torch.device(self._device.name):
            return self._build(model_class, config)

    def batches(self, model: Any, seed: int) -> Iterator[dict[str, torch.Tensor]]:
        """Gives random tokens. Each replica has a seed of its own, so that they route to different experts."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield self._as_batch(self._random_tokens(model, self._rows, generator))

    def check_batch(self, model: Any, sample: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(self._trial.check_seed(sample))
        return self._as_batch(self._random_tokens(model, 1, generator).repeat(self._rows, 1))

    def loss(self, engine: DeepSpeedEngine, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return engine(**batch).loss

    @property
    def _rows(self) -> int:
        return self._trial.micro_batch * self._trial.rows_per_sample

    def _random_tokens(self, model: Any, rows: int, generator: torch.Generator) -> torch.Tensor:
        vocabulary = model.config.get_text_config().vocab_size
        return torch.randint(vocabulary, (rows, self._trial.seq_len), generator=generator)

    def _as_batch(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        tokens = tokens.to(self._device.name)
        return {"input_ids": tokens, "labels": tokens}

    def _build(self, model_class: Any, config: Any) -> torch.nn.Module:
        attention = self._trial.knobs.get(ATTENTION.name)
        model = new_model(
            model_class, config, self._trial.task, attn_implementation=attention, **{dtype_argument(): self._dtype}
        )
        model = for_training(model, self._trial.task, self._trial.lora)
        if self._trial.is_check:
            learning.switch_off_dropout(model)  # of the adapters, which the config does not have
        return model.train()
