"""Reports what this machine has, and proves that a trial, a memory limit and a reading of the peak work on it."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from autotune.api import demo
from autotune.api.local import local_workers, probe
from autotune.api.stored_runner import StoredRunner
from autotune.launch.pool import Pool
from autotune.report.diagnosis import Check, Diagnosis
from autotune.report.summary import describe_record
from autotune.spec.inputs import Inputs
from autotune.spec.job import read_job
from autotune.spec.record import Record
from autotune.spec.trial import Trial
from autotune.spec.units import format_size
from autotune.store.run_folder import RunFolder

_BYTES_OF_STATE = 16  # per parameter in fp32: the weight, its gradient and Adam's two moments


def diagnose() -> Diagnosis:
    baseline = {"zero_stage": 0, "optimizer": "adamw_torch_fused"}
    inputs = Inputs.read(read_job(None, demo.JOB | {"precision": "fp32", "baseline": baseline}))
    folder = RunFolder(Path(tempfile.mkdtemp(prefix="autotune-doctor-")))
    with (
        contextlib.closing(Pool(None, folder.path / "ray.log")) as pool,
        contextlib.closing(local_workers(folder.path / "workers.log")) as workers,
    ):
        gpus = pool.connect(None, 2, lambda: None)
        hardware = pool.reserve(1, lambda: None)
        ops = workers.start("autotune.training.ops:describe_ops", hardware.model_dump()).answer()
        setup = inputs.setup(probe(workers, inputs, lambda: None), hardware, gpus)
        runner, trial = StoredRunner(pool, folder, None), Trial.of(setup, inputs.space(setup).baseline)
        fitting = _run(runner, 0, trial)
        checks = [Check(name="a small trial", passed=fitting.status == "ok", detail=describe_record(fitting))]
        if fitting.peak_bytes and fitting.cap_bytes and setup.memory_bytes and fitting.status == "ok":
            least = _BYTES_OF_STATE * setup.facts.parameters
            detail = f"{format_size(fitting.peak_bytes)}, of which the model's state is {format_size(least)}"
            checks.append(
                Check(name="a reading of the peak", passed=least <= fitting.peak_bytes <= 10 * least, detail=detail)
            )
            limit = setup.memory_bytes - fitting.cap_bytes + fitting.peak_bytes // 2
            tight = _run(runner, 1, trial.model_copy(update={"memory_bytes": limit}))
            checks.append(
                Check(name="a forced out-of-memory", passed=tight.status == "oom", detail=describe_record(tight))
            )
    ok = all(check.passed for check in checks)
    if ok:
        shutil.rmtree(folder.path)
    logs = None if ok else str(folder.path)
    return Diagnosis(ok=ok, gpus=gpus, hardware=hardware, ops=ops, checks=checks, logs=logs)


def _run(runner: StoredRunner, number: int, trial: Trial) -> Record:
    runner.start(number, trial)
    while not (record := runner.wait(1)):
        pass
    return record
