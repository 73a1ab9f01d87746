"""Work that needs torch but no device, done in processes beside the tuner."""

import os
from collections.abc import Callable
from pathlib import Path

from autotune.launch.workers import Workers
from autotune.spec.base_config import filled
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.inputs import Inputs


def local_workers(log: Path | None = None) -> Workers:
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return Workers(environment, "autotune.dryrun.preload", log)


def probe(workers: Workers, inputs: Inputs, check: Callable[[], None]) -> ModelFacts:
    """Builds the model without weights, and has DeepSpeed read the base config."""
    if inputs.factory:
        worker = workers.start("autotune.training.factory:probe_factory", inputs.factory.model_dump())
    else:
        lora = inputs.lora.model_dump() if inputs.lora else None
        worker = workers.start("autotune.training.probe:probe_model", inputs.model, lora)
    facts = ModelFacts(**worker.answer(check))
    base, _ = filled(inputs.base, facts.hidden_size, "fp32")
    try:
        workers.start("autotune.training.base_check:check_base", base).answer(check)
    except BadInput as error:
        raise inputs.base_file.blamed(error) from None
    return facts
