"""What this machine can train on. It imports no model's code, so that it answers quickly."""

import contextlib
import ctypes.util
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess

import torch

from autotune.spec.data import Config
from autotune.spec.facts import Hardware
from autotune.spec.optimizers import PACKAGES
from autotune.training.compat.torch_api import cpu_has_bf16
from autotune.training.devices import cuda
from autotune.worker import calls
from autotune.worker.host import host_memory


def library_versions() -> dict[str, str]:
    """Gives the versions of Python and of those libraries, among the ones that matter here, that are installed."""
    names = ("deepspeed", "torch", "transformers", "accelerate", "peft", "ray", "optuna", *PACKAGES)
    versions = {"python": platform.python_version()}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@calls.DESCRIBE_HARDWARE.answered_by
def describe_hardware(_: None) -> Hardware:
    """Describes the GPUs that this process sees, or else the CPU."""
    compiler = _compiler()
    has_compiler = compiler is not None
    free = host_memory().available
    found = cuda.describe() if cuda.is_present() else _describe_cpu(free)
    found["can_build_device_ops"] &= has_compiler
    return Hardware(
        **found,
        host_free_bytes=free,
        can_build_host_ops=has_compiler,
        has_async_io=has_compiler and ctypes.util.find_library("aio") is not None,
        compiler=compiler,
        shared_memory_bytes=_free_shared_memory(),
        versions=library_versions(),
    )


def _compiler() -> str | None:
    """Gives the first line of the C++ compiler's version, or None if there is no compiler."""
    try:
        command = [*shlex.split(os.environ.get("CXX") or "c++"), "--version"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None


def _free_shared_memory() -> int | None:
    with contextlib.suppress(OSError):
        return shutil.disk_usage("/dev/shm").free
    return None


def _describe_cpu(free_bytes: int) -> Config:
    precisions = ["bf16", "fp32"] if cpu_has_bf16() else ["fp32", "bf16"]
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported():
        precisions.append("fp16")
    return {
        "device": "cpu",
        "name": "CPU",
        "why_no_gpu": cuda.why_absent(),
        "precisions": precisions,
        "free_bytes": free_bytes,
        "can_build_device_ops": True,
        "has_flash_attention": False,
    }
