"""Our own training loop, for the workloads that bring none."""

import abc
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config
from autotune.spec.trial import Trial
from autotune.training import learning
from autotune.training.batch import map_tensors
from autotune.training.compat.deepspeed_api import set_accumulation
from autotune.training.devices.device import Device
from autotune.training.engine import start_engine
from autotune.training.gradient_norms import GradientNorms
from autotune.training.observer import Observer
from autotune.training.workloads.generation import rehearse_generation
from autotune.training.workloads.workload import Workload

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class LoopWorkload(Workload):
    """A workload that gives a model, its batches and its loss, and leaves the loop to us."""

    def __init__(self, trial: Trial, device: Device) -> None:
        self._trial = trial
        self._device = device
        self._dtype = _DTYPES[trial.precision]
        self._is_checking = False

    @abc.abstractmethod
    def build_model(self, ds_config: Config) -> torch.nn.Module:
        """Gives the model, in training mode."""

    @abc.abstractmethod
    def batches(self, model: torch.nn.Module, seed: int) -> Iterator[Any]:
        """Gives this rank's micro batches on its device, without end."""

    @abc.abstractmethod
    def check_batch(self, model: torch.nn.Module, sample: int) -> Any:
        """Gives a micro batch that repeats one of a check's samples, so that its size does not change the loss."""

    @abc.abstractmethod
    def loss(self, engine: DeepSpeedEngine, batch: Any) -> torch.Tensor:
        """Runs the forward pass. It gives only the loss, or the logits would live on through the next one."""

    def train(self, observer: Observer) -> None:
        trial = self._trial
        config = trial.engine_config()
        model = self.build_model(config)
        hooks = [GradientNorms(model, trial.checked_updates)] if trial.has_check else []
        engine = self._start_engine(model, config)
        batches = self.batches(engine.module, trial.dims.sample_seed(trial.seed, engine.global_rank))
        new_tokens = trial.generate
        if new_tokens:
            observer.rehearse("evaluate", lambda: rehearse_generation(engine.module, next(batches), new_tokens))
        observer.attach(engine, *hooks)
        if trial.is_check:
            self._check(engine, observer)
        elif trial.has_check:
            set_accumulation(engine, trial.check_accumulation)
            with observer.uncounted_memory():  # a check reads gradients, for which the user's job needs no room
                self._check(engine, observer)
            set_accumulation(engine, trial.accumulation_run)
        while not observer.done:
            engine.backward(self.loss(engine, next(batches)))
            engine.step()

    def _check(self, engine: DeepSpeedEngine, observer: Observer) -> None:
        """Trains on the check's samples, without dropout."""
        trial = self._trial
        batches = [self.check_batch(engine.module, sample) for sample in range(trial.check_samples)]
        samples = itertools.cycle(trial.samples_to_check(engine.global_rank))
        self._is_checking = True
        with learning.without_randomness(engine.module):
            while not observer.done and observer.applied_updates < trial.checked_updates:
                # A copy is given, because a loss may take entries out of its batch.
                engine.backward(self.loss(engine, map_tensors(torch.clone, batches[next(samples)])))
                engine.step()
        self._is_checking = False

    def _start_engine(self, model: torch.nn.Module, config: Config) -> DeepSpeedEngine:
        options = None
        if self._trial.has_check:
            self._seed_for_check(model)
            options = learning.check_options(model, config)
        return start_engine(model, config, self._trial.knobs, optimizer_options=options)

    def _seed_for_check(self, model: torch.nn.Module) -> None:
        learning.seed_by_name(model)
