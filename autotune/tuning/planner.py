"""A job set up for dry runs alone: no Ray, and no device."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

from autotune.inputs.inputs import Inputs
from autotune.knobs.space import Space
from autotune.launch.estimator import Estimator
from autotune.launch.workers import Workers
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware, ModelFacts
from autotune.tuning.local import in_environment, local_workers, open_estimator, probe
from autotune.tuning.training_place import named_python
from autotune.worker import calls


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
        return inputs.space(inputs.setup(self.facts, self.hardware, inputs.job.gpus or self.hardware.count))


@contextlib.contextmanager
def open_planner(inputs: Inputs, check: Callable[[], None] = lambda: None) -> Iterator[Planner]:
    """Starts the workers for a job's dry runs. `check` is called whenever they are waited for, and may raise."""
    if inputs.job.command:
        raise BadInput("command: a script is never dry-run. Give --model in its place, or use `run`.")
    python = named_python(inputs.job, check)
    with contextlib.closing(local_workers(python=python)) as workers:
        hardware = inputs.job.gpu.hardware() if inputs.job.gpu else _present_hardware(python, check)
        inputs = in_environment(inputs, workers, python, check)
        facts = probe(workers, inputs, check)
        needs_own_libraries = inputs.capabilities.cannot_dry_run(hardware.device)
        with open_estimator(workers, needs_own_libraries, check) as estimator:
            yield Planner(inputs, facts, hardware, estimator)


def _present_hardware(python: str | None, check: Callable[[], None]) -> Hardware:
    with contextlib.closing(Workers(os.environ, None, python=python)) as workers:
        found = workers.start(calls.DESCRIBE_HARDWARE, None).answer(check)
    # Only a GPU's memory is a limit that goes without saying.
    free_bytes = found.free_bytes if found.device == "cuda" else None
    return found.model_copy(update={"host_free_bytes": None, "free_bytes": free_bytes})
