"""What `doctor` found, and its words."""

from autotune.report.summary import Section
from autotune.spec.data import Data
from autotune.spec.facts import Hardware
from autotune.spec.units import format_size


class Check(Data):
    """A check is one thing that `doctor` tried, and how it went."""

    name: str
    passed: bool
    detail: str


class Diagnosis(Data):
    """A diagnosis is all that `doctor` found out about the machine."""

    ok: bool
    gpus: int
    hardware: Hardware
    ops: dict[str, str]
    checks: list[Check]
    logs: str | None  # kept only if a check failed


def diagnosis_sections(diagnosis: Diagnosis) -> list[Section]:
    """Puts a diagnosis into words."""
    hardware = diagnosis.hardware
    compiler = hardware.compiler or "none: install g++ for compile, offload and DeepSpeed's optimizers"
    return [
        Section("Devices", _devices(diagnosis)),
        Section("Versions", [f"{name} {version}" for name, version in hardware.versions.items()]),
        Section("Compiler", [compiler]),
        Section("Ops", [f"{name}: {state}" for name, state in diagnosis.ops.items()]),
        Section("Self-check", _checks(diagnosis)),
    ]


def _devices(diagnosis: Diagnosis) -> list[str]:
    hardware = diagnosis.hardware
    if hardware.device == "cuda":
        gpus = f"{diagnosis.gpus} x {hardware.name}, {format_size(hardware.free_bytes or 0)} free on each"
    else:
        gpus = "no GPU: trials run on CPU ranks, and a CPU result does not carry over to a GPU"
    return [
        gpus,
        f"precisions: {', '.join(hardware.precisions)}",
        f"host memory free: {format_size(hardware.host_free_bytes or 0)}",
    ]


def _checks(diagnosis: Diagnosis) -> list[str]:
    lines = []
    for check in diagnosis.checks:
        verdict = "passed" if check.passed else "FAILED"
        lines.append(f"{verdict}: {check.name} ({check.detail})")
    if diagnosis.logs:
        lines.append(f"logs: {diagnosis.logs}")
    return lines
