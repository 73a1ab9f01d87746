"""Holds a job's deadline while its inputs are read, which may mean waiting for the Hub or for a slow disk."""

import concurrent.futures
import threading
import time
from collections.abc import Callable

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job
from autotune.spec.errors import RunFailed

# Even with no time at all a run answers from its records, and it needs its inputs to find them.
_MIN_SECONDS_TO_READ = 5.0


def read_in_time(job: Job, started: float, read: Callable[[Job], Inputs] = Inputs.read) -> Inputs:
    """Reads the job's inputs, or gives up at its deadline. `started` is the `time.monotonic` at the command's start."""
    if not job.time:
        return read(job)
    reading: concurrent.futures.Future[Inputs] = concurrent.futures.Future()

    def read_and_deliver() -> None:
        try:
            reading.set_result(read(job))
        except BaseException as error:
            reading.set_exception(error)

    # A read cannot be cancelled, so it is left behind in a thread that the process does not wait for.
    thread = threading.Thread(target=read_and_deliver, daemon=True)
    thread.start()
    seconds_left = started + job.time - time.monotonic()
    thread.join(min(max(seconds_left, _MIN_SECONDS_TO_READ), threading.TIMEOUT_MAX))
    if not reading.done():
        raise RunFailed(
            "The time was up before the job's files were read, so nothing was started. "
            "If the Hub is slow, give --model a folder with the model's config.json. Or give more --time."
        )
    return reading.result()
