"""Work that needs torch but no device, done in processes beside the tuner."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.inputs.base.base_config import filled
from autotune.inputs.command.words import check_script
from autotune.inputs.inputs import Inputs
from autotune.inputs.job_defaults import DEFAULT_SEQ_LEN
from autotune.inputs.task import task_of
from autotune.launch import gpus
from autotune.launch.estimator import Estimator
from autotune.launch.workers import Workers
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.workload import Command, Launch
from autotune.worker import calls
from autotune.worker.preloading import Preload


def local_workers(log: Path | None = None, python: str | None = None) -> Workers:
    """Starts the fork server for probes and dry runs. Its workers see no GPU."""
    environment = {**os.environ, **gpus.showing([]), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    return Workers(environment, Preload(("autotune.dryrun.preload",)), log, python)


@contextlib.contextmanager
def open_estimator(workers: Workers, needs_own_libraries: bool, check: Callable[[], None]) -> Iterator[Estimator]:
    """Gives an estimator on these workers, or on new ones in the tuner's own environment."""
    with contextlib.ExitStack() as started:
        if needs_own_libraries:
            workers = started.enter_context(contextlib.closing(local_workers(workers.log)))
        yield started.enter_context(contextlib.closing(Estimator(workers, check)))


def in_environment(inputs: Inputs, workers: Workers, python: str | None, check: Callable[[], None]) -> Inputs:
    """Gives the inputs with what the workers' libraries can do."""
    capabilities = workers.start(calls.PROBE_CAPABILITIES, None).answer(check)
    return dataclasses.replace(inputs, python=python, capabilities=capabilities)


def model_request(inputs: Inputs) -> calls.ModelRequest:
    """Gives the request that asks about the job's Hugging Face model."""
    job = inputs.job
    seq_len = job.seq_len or DEFAULT_SEQ_LEN
    return calls.ModelRequest(
        model=inputs.model, lora=inputs.lora, task=task_of(job), seq_len=seq_len, generate=job.generate
    )


def probe(workers: Workers, inputs: Inputs, check: Callable[[], None]) -> ModelFacts:
    """Builds the model without weights, and has DeepSpeed read the base config."""
    if inputs.factory:
        facts = workers.start(calls.PROBE_FACTORY, inputs.factory).answer(check)
    else:
        facts = workers.start(calls.PROBE_MODEL, model_request(inputs)).answer(check)
    base, _ = filled(inputs.base, facts.hidden_size, "fp32")
    try:
        workers.start(calls.CHECK_BASE, base).answer(check)
    except BadInput as error:
        raise inputs.base_file.blamed(error) from None
    return facts


def read_launch(workers: Workers, command: Command, check: Callable[[], None]) -> Launch:
    """Finds out how a command starts its ranks, by its launcher's own parser."""
    launch = workers.start(calls.READ_LAUNCH, command).answer(check)
    if not launch.is_module:
        check_script(launch.target, Path(launch.folder))
    return launch.model_copy(update={"secrets": command.secrets, "secret_names": sorted(command.secrets)})
