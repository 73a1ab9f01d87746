"""Our own training loop: one client of the observer."""

from typing import Any

from autotune.spec.trial import Trial
from autotune.training import learning, workload
from autotune.training.device import Device
from autotune.training.engine import start_engine
from autotune.training.observer import Observer


def start_up(trial: Trial, device: Device) -> Any:
    config = trial.engine_config()
    model = workload.build_model(trial, config, device.name)
    if trial.purpose != "check":
        return start_engine(model, config, trial.knobs)
    learning.seed_by_name(model)
    return start_engine(model, config, trial.knobs, optimizer_options=learning.check_options(model, config))


def train(engine: Any, trial: Trial, device: Device, observer: Observer) -> None:
    observer.attach(engine)
    batches = workload.batches(trial, engine.module, engine.global_rank, device.name)
    while not observer.done:
        # Only the loss is kept: the logits would otherwise live on through the next forward pass.
        engine.backward(engine(**next(batches)).loss)
        engine.step()
