"""What this machine can train on. It imports torch alone, so that it answers quickly."""

import contextlib
import ctypes.util
import importlib.metadata
import os
import platform
import shlex
import subprocess

import torch

from autotune.spec.data import Config
from autotune.spec.facts import Hardware
from autotune.spec.host import host_memory
from autotune.spec.optimizers import PACKAGES
from autotune.training import cuda


def library_versions() -> dict[str, str]:
    names = ("deepspeed", "torch", "transformers", "ray", "optuna", *PACKAGES)
    versions = {"python": platform.python_version()}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def describe_hardware() -> Config:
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
        versions=library_versions(),
    ).model_dump()


def _compiler() -> str | None:
    try:
        command = [*shlex.split(os.environ.get("CXX") or "c++"), "--version"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None


def _describe_cpu(free_bytes: int) -> Config:
    features = torch.cpu.get_capabilities()
    # Without instructions for it, bf16 is many times slower than fp32.
    has_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    precisions = ["bf16", "fp32"] if has_bf16 else ["fp32", "bf16"]
    has_fp16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return {
        "device": "cpu",
        "name": "CPU",
        "precisions": [*precisions, "fp16"] if has_fp16 else precisions,
        "free_bytes": free_bytes,
        "can_build_device_ops": True,
        "has_flash_attention": False,
    }
