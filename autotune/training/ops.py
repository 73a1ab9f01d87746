"""DeepSpeed's compiled ops: which ones a candidate needs, and building them safely."""

import contextlib
import importlib
import os
import sysconfig
from pathlib import Path

import psutil
from deepspeed.accelerator import get_accelerator
from deepspeed.git_version_info import installed_ops
from filelock import FileLock
from torch.utils.cpp_extension import _get_build_directory

from autotune.spec.data import Config


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would spend minutes building an op that only inference uses."""
    # By name, because the attribute `deepspeed.comm.torch` is torch itself.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None


def load_op(builder_name: str) -> None:
    """Builds the op if need be. DeepSpeed then finds it loaded."""
    builder = get_accelerator().create_op_builder(builder_name)
    # ninja is installed beside this interpreter, which need not be on the PATH.
    scripts = sysconfig.get_path("scripts")
    if scripts not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])
    folder = Path(_get_build_directory(builder.name, verbose=False))
    with FileLock(folder / "autotune.lock"):
        remove_if_stale(str(folder / "lock"))
        builder.load(verbose=False)


def describe_ops(hardware: Config) -> dict[str, str]:
    buildable = {
        "fused_adam": hardware["can_build_device_ops"],
        "cpu_adam": hardware["can_build_host_ops"],
        "async_io": hardware["has_async_io"],
    }
    states = {}
    for name, can_build in buildable.items():
        if installed_ops.get(name) or any(Path(_get_build_directory(name, verbose=False)).glob("*.so")):
            states[name] = "built"
        else:
            states[name] = "is built when first needed" if can_build else "cannot be built here"
    return states


def remove_if_stale(path: str) -> None:
    """A killed build leaves torch's lock file, and later ones wait for ever. A live build keeps it open."""
    if not (lock := Path(path)).exists():
        return
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(file.path == str(lock.resolve()) for file in process.open_files()):
                return
    lock.unlink(missing_ok=True)
