"""What `doctor` found, and its words."""

from autotune.report.summary import Section, without_empty
from autotune.spec.capabilities import Capabilities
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
    builds: list[Check]  # of ops, without which a run is slower or has fewer choices, but still works
    warnings: list[str]
    logs: str | None  # kept only if a check or a build failed
    python: str
    capabilities: Capabilities


def diagnosis_headline(diagnosis: Diagnosis) -> str:
    """Gives the verdict."""
    if not diagnosis.ok:
        return "The self-check failed"
    return "This machine can run trials, with warnings" if _warnings(diagnosis) else "This machine can run trials"


def diagnosis_sections(diagnosis: Diagnosis) -> list[Section]:
    """Puts a diagnosis into words."""
    hardware = diagnosis.hardware
    compiler = hardware.compiler or "none: install g++ for compile, offload and DeepSpeed's optimizers"
    versions = [f"{name} {version}" for name, version in hardware.versions.items()]
    sections = [
        Section("Warnings", _warnings(diagnosis)),
        Section("Devices", _devices(diagnosis)),
        Section("Versions", [diagnosis.python, *versions]),
        Section("What these versions lack", _lacks(diagnosis.capabilities)),
        Section("Compiler", [compiler, *_toolkit(hardware)]),
        Section("Ops", [f"{name}: {state}" for name, state in diagnosis.ops.items()]),
        Section("Self-check", _checks(diagnosis)),
    ]
    return without_empty(sections)


def _warnings(diagnosis: Diagnosis) -> list[str]:
    unbuilt = [f"Runs will do without {build.name}. {build.detail}" for build in diagnosis.builds if not build.passed]
    return [*diagnosis.warnings, *unbuilt]


def _toolkit(hardware: Hardware) -> list[str]:
    if not hardware.torch_cuda_version:
        return []
    return [
        f"nvcc {hardware.nvcc_version or 'is missing'}, and torch was built with CUDA {hardware.torch_cuda_version}"
    ]


def _lacks(capabilities: Capabilities) -> list[str]:
    features = [
        (
            "deepspeed",
            "clipping for a config without gradient_clipping",
            capabilities.default_clipping,
        ),
        ("deepspeed", "Muon", capabilities.has_muon),
        ("deepspeed", f"the keys {', '.join(capabilities.missing_keys)}", not capabilities.missing_keys),
        ("transformers", "checkpointing of every n-th layer", capabilities.can_checkpoint_some_layers),
        ("transformers", "offloaded checkpoints", capabilities.can_offload_checkpoints),
        ("transformers", "a way to change the attention of a script's model", capabilities.can_switch_attention),
        ("torch", "a way to meter compiled code on CPU ranks", capabilities.can_watch_compiled_code),
        ("torch", "what a dry run for a GPU needs", capabilities.can_dry_run_a_gpu),
    ]
    return [f"{capabilities.library(name)} lacks {feature}" for name, feature, is_there in features if not is_there]


def _devices(diagnosis: Diagnosis) -> list[str]:
    hardware = diagnosis.hardware
    if hardware.device == "cuda":
        gpus = f"{diagnosis.gpus} x {hardware.name}, {format_size(hardware.free_bytes or 0)} free on each"
    else:
        gpus = "no GPU: trials run on CPU ranks, and a CPU result does not carry over to a GPU"
    lines = [
        gpus,
        f"precisions: {', '.join(hardware.precisions)}",
        f"host memory free: {format_size(hardware.host_free_bytes or 0)}",
    ]
    if hardware.shared_memory_bytes is not None:
        lines.append(f"/dev/shm free: {format_size(hardware.shared_memory_bytes)}")
    return lines


def _checks(diagnosis: Diagnosis) -> list[str]:
    lines = []
    for check in diagnosis.checks:
        verdict = "passed" if check.passed else "FAILED"
        lines.append(f"{verdict}: {check.name} ({check.detail})")
    if diagnosis.logs:
        lines.append(f"logs: {diagnosis.logs}")
    return lines
