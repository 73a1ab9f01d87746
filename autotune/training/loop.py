"""Our own training loop: one client of the observer."""

from typing import Any

from autotune.spec.trial import Trial
from autotune.training import learning
from autotune.training.device import Device
from autotune.training.engine import start_engine
from autotune.training.factory import FactoryWorkload
from autotune.training.generation import rehearse_generation
from autotune.training.observer import Observer
from autotune.training.workload import LanguageModelWorkload


class Loop:
    def __init__(self, trial: Trial, device: Device) -> None:
        """Builds the model and starts its engine."""
        self._trial = trial
        self._workload = (
            FactoryWorkload(trial, trial.factory, device.name)
            if trial.factory
            else LanguageModelWorkload(trial, device.name)
        )
        config, options = trial.engine_config(), None
        model = self._workload.build_model(config)
        if trial.purpose == "check":
            learning.seed_by_name(model)
            options = learning.check_options(model, config)
        self.engine: Any = start_engine(model, config, trial.knobs, optimizer_options=options)

    def train(self, observer: Observer) -> None:
        engine, tokens = self.engine, self._trial.generate
        batches = self._workload.batches(engine.module, engine.global_rank)
        if tokens:
            observer.rehearse(
                "evaluate", lambda: rehearse_generation(engine.module, next(batches)["input_ids"], tokens)
            )
        observer.attach(engine)
        while not observer.done:
            # Only the loss is kept: the logits would otherwise live on through the next forward pass.
            engine.backward(self._workload.loss(engine, next(batches)))
            engine.step()
