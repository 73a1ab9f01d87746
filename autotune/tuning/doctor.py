"""Reports what trials would meet here, and proves that they, a memory limit and a reading of the peak work."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.launch.pool import Pool
from autotune.report.diagnosis import Diagnosis
from autotune.spec.data import Config
from autotune.spec.errors import MachineLost, RunFailed
from autotune.spec.machine_warnings import machine_warnings
from autotune.store.run_folder import RunFolder
from autotune.tuning import self_check
from autotune.tuning.local import in_environment, local_workers, probe
from autotune.tuning.stored_runner import StoredRunner
from autotune.tuning.training_place import named_python

_CPU_RANKS = 2  # so that a collective is part of the check
_MAX_ATTEMPTS = 3  # on a loaded machine Ray can fail to start, and then start well

Say = Callable[[str], None]


def diagnose(options: Config, say: Say) -> Diagnosis:
    """Runs the self-check where a run with these job keys would run. Its logs are kept if anything is wrong."""
    inputs = Inputs.read(read_job(None, self_check.JOB | options))
    python = named_python(inputs.job)
    folder = RunFolder(Path(tempfile.mkdtemp(prefix="autotune-doctor-")))
    folder.log("ray.log").parent.mkdir()
    try:
        diagnosis = _through_faults(inputs, python, folder, say)
    except RunFailed as error:
        raise RunFailed(f"{error} The logs are kept in {folder.path}.") from None
    if diagnosis.ok and all(check.passed for check in diagnosis.builds):
        shutil.rmtree(folder.path)
        return diagnosis
    return diagnosis.model_copy(update={"logs": str(folder.path)})


def _through_faults(inputs: Inputs, python: str | None, folder: RunFolder, say: Say) -> Diagnosis:
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return _examine(inputs, python, folder, say)
        except MachineLost as loss:
            say(f"{loss} Trying again.")
    return _examine(inputs, python, folder, say)


def _examine(inputs: Inputs, python: str | None, folder: RunFolder, say: Say) -> Diagnosis:
    with (
        contextlib.closing(Pool(inputs.job.ray_address, folder.log("ray.log"), python)) as pool,
        contextlib.closing(local_workers(folder.log("workers.log"), python)) as workers,
    ):
        if pool.note:
            say(pool.note)
        ranks = pool.connect(inputs.job.gpus, _CPU_RANKS, lambda: None)
        hardware = pool.reserve(1, lambda: None)
        inputs = in_environment(inputs, workers, python, lambda: None)
        facts = probe(workers, inputs, lambda: None)
        say("Building DeepSpeed's two Adams, which takes a few minutes the first time.")
        builds = self_check.build_adams(pool)
        broken_ops = [op for op, check in builds.items() if not check.passed]
        hardware = hardware.model_copy(update={"broken_ops": broken_ops})
        trials = self_check.SmallTrials(StoredRunner(pool, folder, None), inputs, facts, hardware, ranks)
        checks = trials.run_all()
        ops = pool.describe_ops(hardware, lambda: None)
    return Diagnosis(
        ok=all(check.passed for check in checks),
        gpus=ranks,
        hardware=hardware,
        ops=ops,
        checks=checks,
        builds=list(builds.values()),
        warnings=machine_warnings(hardware),
        logs=None,
        python=python or sys.executable,
        capabilities=inputs.capabilities,
    )
