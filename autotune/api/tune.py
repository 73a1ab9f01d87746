"""`autotune.tune`."""

import os
import signal
from typing import TYPE_CHECKING, Any

from autotune.api.result import NothingFits, Result
from autotune.report.progress import Progress
from autotune.spec.errors import RunFailed
from autotune.spec.inputs import Inputs
from autotune.spec.job import read_job

if TYPE_CHECKING:
    from autotune.api.remote_run import RemoteRun
    from autotune.api.run import Run


def tune(job: str | os.PathLike[str] | None = None, /, *, quiet: bool = False, **options: Any) -> Result:
    """Searches with real trials for the fastest DeepSpeed config that fits.

    `job` is a job file, and `options` are its keys, which win over it. Ctrl-C returns the best so far.
    """
    inputs = Inputs.read(read_job(job, options))
    run = start_run(inputs, Progress(quiet))
    outcome = run.execute()
    result = Result(outcome, run.folder.path)
    if run.budget.signal == signal.SIGTERM or (run.budget.signal and not outcome.best):
        signal.raise_signal(run.budget.signal)  # the run is saved, and the caller must not go on to train
    if outcome.status == "nothing_fits":
        raise NothingFits(result)
    if outcome.status == "failed":
        raise RunFailed(f"No answer in {run.folder.path}: {outcome.reason}")
    return result


def start_run(inputs: Inputs, progress: Progress, cpu_ranks: int = 1) -> "Run | RemoteRun":
    """Both are slow to import, and bad input should not wait for that."""
    if inputs.job.server:
        from autotune.api.remote_run import RemoteRun

        return RemoteRun(inputs, progress)
    from autotune.api.run import Run

    return Run(inputs, progress, cpu_ranks)
