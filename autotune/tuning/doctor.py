"""Reports what this machine has, and proves that a trial, a memory limit and a reading of the peak work on it."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.knobs.families.optimizer import FUSED_TORCH_ADAM, OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.space import Space
from autotune.launch.pool import Pool
from autotune.report.diagnosis import Check, Diagnosis
from autotune.report.summary import describe_record
from autotune.spec.record import Record
from autotune.spec.trial import Trial
from autotune.spec.units import format_size
from autotune.store.run_folder import RunFolder
from autotune.tuning import demo
from autotune.tuning.local import in_environment, local_workers, probe
from autotune.tuning.stored_runner import StoredRunner
from autotune.tuning.training_place import named_python
from autotune.worker import calls

_CPU_RANKS = 2  # so that a collective is part of the check
_BYTES_OF_STATE = 16  # per parameter in fp32: the weight, its gradient and Adam's two moments
_MAX_PEAK_IN_STATES = 10  # the job's activations are small, so a higher reading is of something else


def diagnose(python: str | None = None) -> Diagnosis:
    """Runs the self-check, in the environment that `python` names if it does. Its logs are kept only if it fails."""
    baseline = {ZERO_STAGE.name: 0, OPTIMIZER.name: FUSED_TORCH_ADAM}  # nothing is sharded, and nothing is built
    inputs = Inputs.read(read_job(None, demo.JOB | {"precision": "fp32", "baseline": baseline, "python": python}))
    python = named_python(inputs.job)
    folder = RunFolder(Path(tempfile.mkdtemp(prefix="autotune-doctor-")))
    with (
        contextlib.closing(Pool(None, folder.path / "ray.log", python)) as pool,
        contextlib.closing(local_workers(folder.path / "workers.log", python)) as workers,
    ):
        ranks = pool.connect(None, _CPU_RANKS, lambda: None)
        hardware = pool.reserve(1, lambda: None)
        ops = workers.start(calls.DESCRIBE_OPS, hardware).answer()
        inputs = in_environment(inputs, workers, python, lambda: None)
        setup = inputs.setup(probe(workers, inputs, lambda: None), hardware, ranks)
        checks = _self_check(StoredRunner(pool, folder, None), inputs.space(setup))
    is_ok = all(check.passed for check in checks)
    if is_ok:
        shutil.rmtree(folder.path)
    logs = None if is_ok else str(folder.path)
    return Diagnosis(
        ok=is_ok,
        gpus=ranks,
        hardware=hardware,
        ops=ops,
        checks=checks,
        logs=logs,
        python=python or sys.executable,
        capabilities=inputs.capabilities,
    )


def _self_check(runner: StoredRunner, space: Space) -> list[Check]:
    setup = space.setup
    trial = build_trial(setup, space.baseline)
    fitting = _run(runner, 0, trial)
    checks = [Check(name="a small trial", passed=fitting.status == "ok", detail=describe_record(fitting))]
    if fitting.status != "ok" or not (fitting.peak_bytes and fitting.cap_bytes and setup.memory_bytes):
        return checks

    state = _BYTES_OF_STATE * setup.facts.parameters
    is_plausible = state <= fitting.peak_bytes <= _MAX_PEAK_IN_STATES * state
    detail = f"{format_size(fitting.peak_bytes)}, of which the model's state is {format_size(state)}"
    checks.append(Check(name="a reading of the peak", passed=is_plausible, detail=detail))

    outside_allocator = setup.memory_bytes - fitting.cap_bytes
    tight = _run(runner, 1, trial.model_copy(update={"memory_bytes": outside_allocator + fitting.peak_bytes // 2}))
    checks.append(Check(name="a forced out-of-memory", passed=tight.status == "oom", detail=describe_record(tight)))
    return checks


def _run(runner: StoredRunner, number: int, trial: Trial) -> Record:
    runner.start(number, trial)
    record = None
    while not record:
        record = runner.wait(1)
    return record
