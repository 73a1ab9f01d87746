"""Reports what this machine has, and proves that a trial, a memory limit and a reading of the peak work on it."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from autotune.api import demo
from autotune.api.local import local_workers, probe
from autotune.api.stored_runner import StoredRunner
from autotune.launch.pool import Pool
from autotune.report.summary import Section, describe_record
from autotune.spec.data import Data
from autotune.spec.facts import Hardware
from autotune.spec.inputs import Inputs
from autotune.spec.job import read_job
from autotune.spec.record import Record
from autotune.spec.trial import Trial
from autotune.spec.units import format_size
from autotune.store.run_folder import RunFolder

_BYTES_OF_STATE = 16  # per parameter in fp32: the weight, its gradient and Adam's two moments


class Check(Data):
    name: str
    passed: bool
    detail: str


class Diagnosis(Data):
    ok: bool
    gpus: int
    hardware: Hardware
    ops: dict[str, str]
    checks: list[Check]
    logs: str | None  # kept only if a check failed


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


def diagnosis_sections(diagnosis: Diagnosis) -> list[Section]:
    hardware = diagnosis.hardware
    devices = [
        f"{diagnosis.gpus} x {hardware.name}, {format_size(hardware.free_bytes or 0)} free on each"
        if hardware.device == "cuda"
        else "no GPU: trials run on CPU ranks, and a CPU result does not carry over to a GPU",
        f"precisions: {', '.join(hardware.precisions)}",
        f"host memory free: {format_size(hardware.host_free_bytes or 0)}",
    ]
    checks = [f"{'passed' if check.passed else 'FAILED'}: {check.name} ({check.detail})" for check in diagnosis.checks]
    return [
        Section("Devices", devices),
        Section("Versions", [f"{name} {version}" for name, version in hardware.versions.items()]),
        Section("Compiler", [hardware.compiler or "none: install g++ for compile, offload and DeepSpeed's optimizers"]),
        Section("Ops", [f"{name}: {state}" for name, state in diagnosis.ops.items()]),
        Section("Self-check", checks + [f"logs: {diagnosis.logs}"] * bool(diagnosis.logs)),
    ]
