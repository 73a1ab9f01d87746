"""A job set up for dry runs alone: no Ray, and no device."""

import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autotune.inputs.command.script_job import surveyed
from autotune.inputs.inputs import Inputs
from autotune.knobs.space import Space
from autotune.launch.estimator import Estimator
from autotune.launch.workers import Workers
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.workload import Command
from autotune.tuning.dry_route import with_dry_route
from autotune.tuning.local import in_environment, local_workers, model_request, open_estimator, probe, read_launch
from autotune.tuning.survey import DRY_WARNING, survey_without_data
from autotune.tuning.training_place import TrainingPlace, find_place, named_python
from autotune.worker import calls

_CHANGE_THE_MODEL = {"lora_rank", "lora_targets", "objective", "quantize", "images", "image_size", "freeze"}


@dataclasses.dataclass(frozen=True)
class Planner:
    """A job that is ready for dry runs, also with some of its keys changed."""

    inputs: Inputs
    facts: ModelFacts
    hardware: Hardware
    estimator: Estimator

    def space(self, **changes: Any) -> Space:
        """Gives the job's space, with other values for any keys of the job."""
        inputs = self.inputs.changed(**changes)
        facts = self.facts
        changes_images = "seq_len" in changes and facts.images is not None  # which must fit in a sequence
        if changes_images or changes.keys() & _CHANGE_THE_MODEL:
            facts = self.estimator.facts(model_request(inputs))
        return inputs.space(inputs.setup(facts, self.hardware, inputs.job.gpus or self.hardware.count))

    def with_pins_as_baseline(self) -> "Planner":
        """Gives the planner of the one config that a script has with the job's pinned knobs."""
        job = self.inputs.job
        return dataclasses.replace(self, inputs=self.inputs.changed(baseline=job.baseline | job.set, set={}))


@contextlib.contextmanager
def open_planner(inputs: Inputs, check: Callable[[], None] = lambda: None) -> Iterator[Planner]:
    """Starts the workers for a job's dry runs. `check` is called whenever they are waited for, and may raise."""
    place = _find_place(inputs, check)
    python = place.python
    with contextlib.closing(local_workers(python=python)) as workers:
        hardware = inputs.job.gpu.hardware() if inputs.job.gpu else _present_hardware(python, check)
        inputs = dataclasses.replace(in_environment(inputs, workers, python, check), has_trials=False)
        needs_own_libraries = inputs.capabilities.cannot_dry_run(hardware.device)
        if place.command and needs_own_libraries:
            raise BadInput(
                f"command: its {inputs.capabilities.library('torch')} cannot dry-run a GPU. "
                "Give --model in its place, or an environment with a newer torch as --python."
            )
        with open_estimator(workers, needs_own_libraries, check) as estimator:
            if place.command:
                yield _planner_of_script(inputs, place.command, hardware, estimator, check)
            else:
                yield Planner(inputs, probe(workers, inputs, check), hardware, estimator)


def _find_place(inputs: Inputs, check: Callable[[], None]) -> TrainingPlace:
    if not inputs.job.command:
        return TrainingPlace(named_python(inputs.job, check))
    logs = Path(tempfile.mkdtemp(prefix="autotune-"))  # it stays after an error, which names the log
    place = find_place(inputs.job, logs / "command.log", _say, check)
    shutil.rmtree(logs)
    return place


def _planner_of_script(
    inputs: Inputs, command: Command, hardware: Hardware, estimator: Estimator, check: Callable[[], None]
) -> Planner:
    launch = read_launch(estimator.workers, command, check)
    gpus = inputs.job.gpus or launch.gpus or hardware.count
    _say(DRY_WARNING)
    script = survey_without_data(estimator, inputs, launch, hardware, gpus, check)
    facts = script.survey.facts
    inputs = surveyed(inputs, script, hardware.device == "cpu").changed(gpus=gpus)
    inputs = with_dry_route(inputs, lambda tried: tried.space(tried.setup(facts, hardware, gpus)), estimator)
    return Planner(inputs, facts, hardware, estimator)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _present_hardware(python: str | None, check: Callable[[], None]) -> Hardware:
    with contextlib.closing(Workers(os.environ, None, python=python)) as workers:
        found = workers.start(calls.DESCRIBE_HARDWARE, None).answer(check)
    # Only a GPU's memory is a limit that goes without saying.
    free_bytes = found.free_bytes if found.device == "cuda" else None
    return found.model_copy(update={"host_free_bytes": None, "free_bytes": free_bytes})
