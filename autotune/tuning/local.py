"""Work that needs torch but no device, done in processes beside the tuner."""

import os
from collections.abc import Callable
from pathlib import Path

from autotune.inputs.base.base_config import filled
from autotune.inputs.command.words import check_script, read_command
from autotune.inputs.inputs import Inputs
from autotune.launch.workers import Workers
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.workload import Launch
from autotune.worker import calls


def local_workers(log: Path | None = None) -> Workers:
    """Starts the fork server for probes and dry runs. Its workers see no GPU."""
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return Workers(environment, "autotune.dryrun.preload", log)


def probe(workers: Workers, inputs: Inputs, check: Callable[[], None]) -> ModelFacts:
    """Builds the model without weights, and has DeepSpeed read the base config."""
    if inputs.factory:
        facts = workers.start(calls.PROBE_FACTORY, inputs.factory).answer(check)
    else:
        facts = workers.start(calls.PROBE_MODEL, calls.ModelRequest(model=inputs.model, lora=inputs.lora)).answer(check)
    base, _ = filled(inputs.base, facts.hidden_size, "fp32")
    try:
        workers.start(calls.CHECK_BASE, base).answer(check)
    except BadInput as error:
        raise inputs.base_file.blamed(error) from None
    return facts


def read_launch(workers: Workers, words: list[str], check: Callable[[], None]) -> Launch:
    """Finds out how the user's command starts its ranks in the working folder, by its launcher's own parser."""
    request = calls.LaunchRequest(command=read_command(words), folder=str(Path.cwd()))
    launch = workers.start(calls.READ_LAUNCH, request).answer(check)
    if not launch.is_module:
        check_script(launch.target)
    return launch
