"""A script's model, rebuilt from its config, on a batch like the one that the script gave it."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.trial import Trial
from autotune.spec.workload import SurveyedBatch
from autotune.training.batch import loss_of, main_input
from autotune.training.devices.device import Device
from autotune.training.layers import hugging_face_part
from autotune.training.stretching import media_tokens, stretched
from autotune.training.surveyed_batch import batch_like
from autotune.training.workloads.hugging_face import HuggingFaceWorkload


class ReplayWorkload(HuggingFaceWorkload):
    """Stands in for a script that cannot be dry-run itself. It lacks the script's own loss and its other models."""

    def __init__(self, trial: Trial, batch: SurveyedBatch, device: Device) -> None:
        super().__init__(trial, device)
        self._surveyed = batch

    def batches(self, model: Any, seed: int) -> Iterator[dict[str, Any]]:
        known = inspect.signature(type(hugging_face_part(model)).forward).parameters
        switches = {name: value for name, value in self._surveyed.switches.items() if name in known}
        while True:
            batch = self._with_the_trials_rows(batch_like(self._surveyed))
            if "input_ids" in batch:
                batch = stretched(batch, self._trial.seq_len, media_tokens(model))
            yield {name: self._on_device(tensor) for name, tensor in batch.items()} | switches

    def loss(self, engine: DeepSpeedEngine, batch: dict[str, Any]) -> torch.Tensor:
        return loss_of(engine(**batch))

    def _with_the_trials_rows(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        first = main_input(batch)
        assert first is not None
        wanted = self._trial.micro_batch * self._trial.rows_per_sample
        copies = math.ceil(wanted / len(first))
        repeated = {name: torch.cat([tensor] * copies) if tensor.dim() else tensor for name, tensor in batch.items()}
        # Rows cannot be taken away where other tensors, such as the patches of images, belong to them.
        if any(tensor.dim() and len(tensor) != len(first) for tensor in batch.values()):
            return repeated
        return {name: tensor[:wanted] if tensor.dim() else tensor for name, tensor in repeated.items()}

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device.name, self._dtype if tensor.is_floating_point() else tensor.dtype)
