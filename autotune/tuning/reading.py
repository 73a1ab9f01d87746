"""Holds a job's deadline while its inputs are read, which may mean waiting for the Hub or for a slow disk."""

import time
from collections.abc import Callable

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job
from autotune.inputs.waiting import GaveUp, read_within
from autotune.spec.errors import RunFailed


def read_in_time(job: Job, started: float, read: Callable[[Job], Inputs] = Inputs.read) -> Inputs:
    """Reads the job's inputs, or gives up at its deadline. `started` is the `time.monotonic` at the command's start."""
    if not job.time:
        return read(job)
    try:
        return read_within(started + job.time - time.monotonic(), lambda: read(job))
    except GaveUp:
        raise RunFailed(
            "The time was up before the job's files were read, so nothing was started. "
            "If the Hub is slow, give --model a folder with the model's config.json. Or give more --time."
        ) from None
