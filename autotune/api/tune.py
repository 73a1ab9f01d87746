"""`autotune.tune`."""

import os
import signal
import time
from typing import Any

from autotune.api.result import NothingFits, Result
from autotune.inputs.job import read_job
from autotune.report.progress import Progress
from autotune.spec.errors import RunFailed
from autotune.tuning.reading import read_in_time
from autotune.tuning.start import start_run


def tune(job: str | os.PathLike[str] | None = None, /, *, quiet: bool = False, **options: Any) -> Result:
    """Searches with real trials for the fastest DeepSpeed config that fits.

    `job` is a job file, and `options` are its keys, which win over it. Ctrl-C returns the best so far.
    """
    started = time.monotonic()
    inputs = read_in_time(read_job(job, options), started)
    run = start_run(inputs, Progress(quiet), started=started)
    outcome = run.execute()
    result = Result(outcome, run.folder.path)
    stopped_by = run.budget.signal
    if stopped_by and (stopped_by != signal.SIGINT or not outcome.best):
        signal.raise_signal(stopped_by)  # the run is saved, and the caller must not go on to train
    if outcome.status == "nothing_fits":
        raise NothingFits(result)
    if outcome.status == "failed":
        raise RunFailed(f"No answer in {run.folder.path}: {outcome.reason}")
    return result
