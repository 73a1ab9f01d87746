"""A Hugging Face model with random weights, and synthetic batches for it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from transformers.integrations import HfDeepSpeedConfig

from autotune.spec.data import Config
from autotune.training.compat.transformers_api import dtype_argument, initialize_every_shard
from autotune.training.models.architecture import model_class_and_config
from autotune.training.models.audio import keep_every_layer
from autotune.training.models.batches import Batches
from autotune.training.models.building import for_training, new_model
from autotune.training.models.parts import AUDIO_INPUTS
from autotune.training.patches.attention import ATTENTION
from autotune.training.workloads.loop import LoopWorkload


class HuggingFaceWorkload(LoopWorkload):
    """Trains a model that is built from its config alone, on random samples at the full length."""

    _model: torch.nn.Module  # once it is built

    def build_model(self, ds_config: Config) -> torch.nn.Module:
        model_class, config = model_class_and_config(self._trial.model, self._trial.task)
        if model_class.main_input_name in AUDIO_INPUTS:
            keep_every_layer(config)
        torch.manual_seed(self._trial.seed)
        if self._trial.zero_stage == 3:
            # While this object lives, transformers builds models under zero.Init.
            self._sharding = HfDeepSpeedConfig(ds_config)
            initialize_every_shard()
            return self._build(model_class, config)
        with torch.device(self._device.name):
            return self._build(model_class, config)

    def batches(self, model: Any, seed: int) -> Iterator[dict[str, torch.Tensor]]:
        """Gives random samples. Each replica has a seed of its own, so that they route to different experts."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield self._moved(self._batches.make(self._rows, generator))

    def check_batch(self, model: Any, sample: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(self._trial.check_seed(sample))
        one = self._batches.make(1, generator)
        return self._moved({name: torch.cat([tensor] * self._rows) for name, tensor in one.items()})

    def loss(self, engine: DeepSpeedEngine, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self._batches.loss(engine, batch, by_sample=self._is_checking)

    @functools.cached_property
    def _batches(self) -> Batches:
        return Batches(self._model, self._trial.seq_len, self._trial.images)

    @property
    def _rows(self) -> int:
        return self._trial.micro_batch * self._trial.rows_per_sample

    def _moved(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Moves each tensor once, also one that is both input and label. Floats get the model's precision."""
        moved = {
            tensor: tensor.to(self._device.name, self._dtype if tensor.is_floating_point() else tensor.dtype)
            for tensor in dict.fromkeys(batch.values())
        }
        return {name: moved[tensor] for name, tensor in batch.items()}

    def _build(self, model_class: Any, config: Any) -> torch.nn.Module:
        attention = self._trial.knobs.get(ATTENTION.name)
        options = {"attn_implementation": attention, dtype_argument(): self._dtype}
        model = new_model(model_class, config, self._trial.task, has_adapters=bool(self._trial.lora), **options)
        model = for_training(model, self._trial.task, self._trial.lora)
        self._model = model
        return model.train()
