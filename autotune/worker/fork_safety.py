"""Tells whether a process may still fork ranks. It may not once it has started a GPU's driver.

A fork of such a process cannot use the GPU, and the process itself may hold a context, which takes GPU memory from
every trial. Nothing here starts a driver or imports torch.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CUDA_DRIVER = "libcuda.so.1"
_CUDA_SUCCESS = 0
_ROCM_DRIVER = "/dev/kfd"


@contextlib.contextmanager
def counting_gpus_without_the_driver() -> Iterator[None]:
    """Has `torch.cuda.is_available`, which many libraries call as they load, ask NVML until the block ends."""
    users_own = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    try:
        yield
    finally:
        os.environ.pop(_ASK_NVML, None)
        if users_own is not None:
            os.environ[_ASK_NVML] = users_own


def has_touched_a_gpu() -> bool:
    """Tells whether anything in this process has started a GPU's driver, through torch or not."""
    return _has_started_cuda() or _has_started_rocm() or _torch_refuses_a_fork()


def _has_started_cuda() -> bool:
    """Until something calls `cuInit`, the driver answers every question with an error."""
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return False
    count = ctypes.c_int()
    return bool(driver.cuDeviceGetCount(ctypes.byref(count)) == _CUDA_SUCCESS)


def _has_started_rocm() -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.realpath(entry.path) == _ROCM_DRIVER for entry in os.scandir("/proc/self/fd"))
    return False


def _torch_refuses_a_fork() -> bool:
    """Some of torch's calls bar CUDA in later forks without starting it. Only a fork can tell."""
    cuda = sys.modules.get("torch.cuda")
    if not cuda or os.environ.get("DS_ACCELERATOR") == "cpu":
        return False
    pid = os.fork()
    if pid == 0:
        is_refused = True
        try:
            is_refused = cuda._is_in_bad_fork()
        finally:
            os._exit(int(is_refused))
    _, status = os.waitpid(pid, 0)
    return status != 0
