"""What `doctor` found, and its words."""

from autotune.report.summary import Section
from autotune.spec.data import Data
from autotune.spec.facts import Hardware
from autotune.spec.units import format_size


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
