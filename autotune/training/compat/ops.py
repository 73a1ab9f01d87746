"""DeepSpeed's compiled ops: which ones a candidate needs, and building them safely."""

import contextlib
import importlib
from pathlib import Path

import psutil
from deepspeed.accelerator import get_accelerator
from deepspeed.git_version_info import installed_ops
from filelock import FileLock
from torch.utils.cpp_extension import _get_build_directory

from autotune.spec.facts import Hardware
from autotune.training.compat.patching import replace
from autotune.worker import boot, calls


def skip_shared_memory_op() -> None:
    """Keeps DeepSpeed from spending minutes, on a CPU, to build an op that only inference uses."""
    # By name, because the attribute `deepspeed.comm.torch` is torch itself.
    replace(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)


@calls.BUILD_OP.answered_by
def load_op(builder_name: str) -> None:
    """Builds the op if need be. DeepSpeed then finds it loaded."""
    builder = get_accelerator().create_op_builder(builder_name)
    boot.find_own_programs()  # a worker has done so, but `Result.initialize` runs in the user's process
    folder = Path(_get_build_directory(builder.name, verbose=False))
    with FileLock(folder / "autotune.lock"):
        remove_if_stale(str(folder / "lock"))
        builder.load(verbose=False)


@calls.DESCRIBE_OPS.answered_by
def describe_ops(hardware: Hardware) -> dict[str, str]:
    """Says of each op whether it is built, or can be."""
    buildable = {
        "fused_adam": hardware.can_build_device_ops,
        "cpu_adam": hardware.can_build_host_ops,
        "async_io": hardware.has_async_io,
    }
    states = {}
    for name, can_build in buildable.items():
        if _is_built(name):
            states[name] = "built"
        elif can_build:
            states[name] = "is built when first needed"
        else:
            states[name] = "cannot be built here"
    return states


@calls.FIND_BUILT_OPS.answered_by
def find_built_ops(builder_names: list[str]) -> list[str]:
    """Names those of the builders whose op is built already."""
    builders = {name: get_accelerator().create_op_builder(name) for name in builder_names}
    return [name for name, builder in builders.items() if builder and _is_built(builder.name)]


def _is_built(op_name: str) -> bool:
    return bool(installed_ops.get(op_name)) or any(Path(_get_build_directory(op_name, verbose=False)).glob("*.so"))


def remove_if_stale(path: str) -> None:
    """Removes torch's lock file if a killed build left it, or later ones wait for ever. A live build keeps it open."""
    lock = Path(path)
    if not lock.exists():
        return
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(file.path == str(lock.resolve()) for file in process.open_files()):
                return
    lock.unlink(missing_ok=True)
