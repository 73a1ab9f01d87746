"""A job set up for dry runs alone: no Ray, and no device."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

from autotune.api.local import local_workers, probe
from autotune.launch.estimator import Estimator
from autotune.launch.workers import Workers
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.inputs import Inputs
from autotune.spec.space import Space


@dataclasses.dataclass(frozen=True)
class Desk:
    inputs: Inputs
    facts: ModelFacts
    hardware: Hardware
    estimator: Estimator

    def space(self, **changes: Any) -> Space:
        inputs = self.inputs.changed(**changes)
        return inputs.space(inputs.setup(self.facts, self.hardware, inputs.job.gpus or self.hardware.count))


@contextlib.contextmanager
def open_desk(inputs: Inputs, check: Callable[[], None] = lambda: None) -> Iterator[Desk]:
    if inputs.job.command:
        raise BadInput("command: a script is never dry-run. Give --model in its place, or use `run`.")
    with contextlib.closing(local_workers()) as workers:
        hardware = inputs.job.gpu.hardware() if inputs.job.gpu else _present_hardware()
        yield Desk(inputs, probe(workers, inputs, lambda: None), hardware, Estimator(workers, check))


def _present_hardware() -> Hardware:
    with contextlib.closing(Workers(os.environ, None)) as workers:
        found = Hardware(**workers.start("autotune.training.hardware:describe_hardware").answer())
    # Only a GPU's memory is a limit that goes without saying.
    return found.model_copy(
        update={"host_free_bytes": None, "free_bytes": found.free_bytes if found.capability else None}
    )
