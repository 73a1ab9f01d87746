"""Holds a job's deadline while its inputs are read, which may mean waiting for the Hub or for a slow disk."""

import time
from collections.abc import Callable

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job
from autotune.inputs.waiting import GaveUp, wait_for
from autotune.spec.errors import RunFailed

# Even with no time at all a run answers from its records, and it needs its inputs to find them.
_MIN_SECONDS_TO_READ = 5.0


def read_in_time(job: Job, started: float, read: Callable[[Job], Inputs] = Inputs.read) -> Inputs:
    """Reads the job's inputs, or gives up at its deadline. `started` is the `time.monotonic` at the command's start."""
    if not job.time:
        return read(job)
    until = max(started + job.time, time.monotonic() + _MIN_SECONDS_TO_READ)
    try:
        return wait_for(lambda: read(job), must_give_up=lambda: time.monotonic() > until)
    except GaveUp:
        raise RunFailed(
            "The time was up before the job's files were read, so nothing was started. "
            "If the Hub is slow, give --model a folder with the model's config.json. Or give more --time."
        ) from None
