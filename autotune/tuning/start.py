"""Chooses between a run on this machine's Ray and a run on a tuning service."""

import dataclasses
import os
from typing import TYPE_CHECKING

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import notes_on_unused_keys
from autotune.launch.sites import check_ranks, site_of
from autotune.report.progress import Progress
from autotune.spec.errors import BadInput
from autotune.spec.samplers import SAMPLERS

if TYPE_CHECKING:
    from autotune.tuning.remote_run import RemoteRun
    from autotune.tuning.run import Run


def start_run(
    inputs: Inputs, progress: Progress, cpu_ranks: int = 1, started: float | None = None
) -> "Run | RemoteRun":
    """Gives the run that the job asks for. Both kinds are slow to import, and bad input should not wait for that."""
    if inputs.job.server:
        if not isinstance(inputs.job.sampler, str):
            raise BadInput(f"sampler: an object cannot be sent to a service. Give one of {', '.join(SAMPLERS)}.")

        from autotune.tuning.remote_run import RemoteRun

        return RemoteRun(inputs, progress)
    check_ranks(inputs.job.gpus, site_of(inputs.job.ray_address, os.environ))
    from autotune.tuning.run import Run

    unused = notes_on_unused_keys(inputs.job.model_copy(update={"gpu": None}), "run")  # which has a note of its own
    return Run(dataclasses.replace(inputs, notes=[*inputs.notes, *unused]), progress, cpu_ranks, started)
