"""The one file that knows CUDA."""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess

import torch

from autotune.spec import allocator
from autotune.spec.data import Config
from autotune.spec.gpu import AMPERE, precisions_of
from autotune.spec.units import GIB, MIB, format_size
from autotune.training.compat import deepcompile, memory, torch_api
from autotune.training.devices.device import Device

_NEARLY_FULL = 0.95  # of the GPU's memory; above it, an error that names no cause may well be an OOM
_MAX_CONTEXT_BYTES = GIB  # of a process that has allocated nothing yet
_MAX_DRIVER_SECONDS = 30  # nvidia-smi can hang on a faulty GPU


class DeviceBusy(RuntimeError):
    """Other processes hold so much of a GPU's memory that less than the limit is free."""


def is_present() -> bool:
    """Tells whether this process sees a GPU."""
    return torch.cuda.is_available()


def is_in_use() -> bool:
    """Tells whether this process has begun to use a GPU."""
    return bool(torch.cuda.is_initialized())


def expands_segments() -> bool:
    """Tells whether this process's allocator has expandable segments."""
    return allocator.expands_segments(_allocator_settings())


def expand_segments() -> None:
    """Switches expandable segments on for all memory that this process has yet to take from the GPU."""
    if expands_segments():
        return
    settings = allocator.with_expandable_segments(_allocator_settings(), True)
    os.environ[allocator.ALLOCATOR_VARIABLE] = settings  # for an allocator that has not started, and reads it then
    torch_api.set_allocator_settings(settings)
    torch.cuda.empty_cache()  # its free segments are of the old kind


def _allocator_settings() -> str:
    live = torch_api.live_allocator_settings()
    return allocator.allocator_settings(os.environ) if live is None else live


def why_absent() -> str:
    """Gives torch's reason for seeing no GPU, such as a driver that is too old for it."""
    try:
        torch.cuda.init()
    except Exception as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return "it sees none"


def toolkit_versions() -> Config:
    """Gives the fields of `Hardware` for the nvcc that would build DeepSpeed's ops, and for torch's own CUDA."""
    from torch.utils.cpp_extension import CUDA_HOME

    printed = _output_of([f"{CUDA_HOME}/bin/nvcc", "--version"]) if CUDA_HOME else ""
    release = re.search(r"release (\d+\.\d+)", printed)
    return {"nvcc_version": release[1] if release else None, "torch_cuda_version": torch.version.cuda}


def describe() -> Config:
    """Gives the fields of `Hardware` for the visible GPUs."""
    from torch.utils.cpp_extension import CUDA_HOME, ROCM_HOME

    major, minor = torch.cuda.get_device_capability(0)
    count = torch.cuda.device_count()
    others_bytes = max(_held_by_others(index) for index in range(count))  # before anything here makes a context
    return {
        **toolkit_versions(),
        "others_bytes": others_bytes,
        "device": "cuda",
        "name": torch.cuda.get_device_name(0),
        "precisions": precisions_of(major),
        "free_bytes": min(_free_bytes(index) for index in range(count)),
        "count": count,
        "capability": major + minor / 10,
        "can_build_device_ops": bool(CUDA_HOME or ROCM_HOME),
        "has_flash_attention": major >= AMPERE and importlib.util.find_spec("flash_attn") is not None,
        "has_flash_attention_3": major >= AMPERE and _is_installed("flash-attn-3"),
        "allocator_settings": allocator.allocator_settings(os.environ),
    }


def _is_installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def _free_bytes(index: int) -> int:
    return _free_before_use(index) or torch.cuda.mem_get_info(index)[0]


def _held_by_others(index: int) -> int:
    used = _ask_the_driver(index, "memory.used")
    if used is not None:
        return used
    free, total = torch.cuda.mem_get_info(index)  # on ROCm, which has no nvidia-smi
    return max(0, total - free - _MAX_CONTEXT_BYTES)


def _free_before_use(index: int) -> int | None:
    """Asks the driver, because torch can only tell once its own context has taken a share."""
    return _ask_the_driver(index, "memory.free")


def _ask_the_driver(index: int, figure: str) -> int | None:
    uuid = torch.cuda.get_device_properties(index).uuid
    mebibytes = _output_of(["nvidia-smi", f"--id=GPU-{uuid}", f"--query-gpu={figure}", "--format=csv,noheader,nounits"])
    return int(mebibytes) * MIB if mebibytes.isdecimal() else None


def _output_of(command: list[str]) -> str:
    """Gives what a program prints, or nothing if it is missing or fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_MAX_DRIVER_SECONDS)
        return answer.stdout.strip()
    return ""


class CudaDevice(Device):
    """A GPU is measured by torch's allocator, which is capped at the limit less what the rank holds outside it."""

    backend = "nccl"

    def __init__(self, limit: int | None, index: int) -> None:
        self.name = f"cuda:{index}"
        self._index = index
        self._limit = limit
        self._cap: int | None = None
        self._reserved = 0
        self._free_at_start = _free_before_use(index)
        if limit and self._free_at_start and self._free_at_start < limit:
            raise DeviceBusy(
                f"GPU {index} is busy: it has {format_size(self._free_at_start)} free, "
                f"and the limit is {format_size(limit)}"
            )
        self._reset_peaks = torch.cuda.reset_peak_memory_stats  # `start` switches it off for everyone else
        torch.cuda.set_device(index)

    def start(self) -> None:
        self.highest([0.0])  # NCCL allocates its buffers in the first collective
        self._cap_allocator()
        memory.keep_peaks_from_being_reset()
        deepcompile.optimize_within_the_warm_up()
        if self._cap:  # so that DeepSpeed behaves as on a GPU of that size
            memory.report_available_memory(self._room_under_the_cap)

    def take_peak(self) -> int:
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        self._reserved = max(self._reserved, stats["reserved_bytes"]["all"]["peak"])
        self._reset_peaks(self._index)
        return int(stats["allocated_bytes"]["all"]["peak"])

    def lift_limit(self) -> None:
        torch.cuda.set_per_process_memory_fraction(1.0, self._index)

    def restore_limit(self) -> None:
        torch.cuda.empty_cache()  # the cap is tested only when the allocator asks for more
        self._cap_allocator()
        self._reset_peaks(self._index)
        self._reserved = 0

    def end_warm_up(self) -> None:
        # Kernels and further communicators have been loaded since, and left less for the allocator.
        self._cap_allocator()
        if self._cap and torch.cuda.memory_reserved(self._index) > self._cap:
            torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def stamp(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        milliseconds = start.elapsed_time(end)
        return float(milliseconds) / 1000

    def host_buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def memory_report(self) -> Config:
        retries = torch.cuda.memory_stats_as_nested_dict(self._index)["num_alloc_retries"]
        return {"cap_bytes": self._cap, "reserved_bytes": self._reserved, "allocator_retries": retries}

    def failure_report(self) -> Config:
        free, total = torch.cuda.mem_get_info(self._index)
        return {"device_nearly_full": free < (1 - _NEARLY_FULL) * total}

    def _room_under_the_cap(self) -> int:
        return max(0, (self._cap or 0) - torch.cuda.memory_allocated(self._index))

    def _cap_allocator(self) -> None:
        if not self._limit:
            return
        free, total = torch.cuda.mem_get_info(self._index)
        # Without the driver's answer, other processes' memory counts as ours, which errs on the safe side.
        ours = (self._free_at_start or total) - free
        outside_allocator = max(0, ours - torch.cuda.memory_reserved(self._index))
        self._cap = max(1, min(self._limit - outside_allocator, total))
        torch.cuda.set_per_process_memory_fraction(self._cap / total, self._index)
