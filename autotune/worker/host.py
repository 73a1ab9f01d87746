"""The memory and the cores that this process may use, also inside a container or a Slurm job."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from autotune.worker.cgroups import PROC, cgroup_folders, read_counters


class HostMemory(NamedTuple):
    """These are the bytes of memory that this process's host has, and those that are still to be had."""

    total: int
    available: int

    def within(self, other: "HostMemory") -> "HostMemory":
        """Gives what is left for a process that is held to both."""
        return HostMemory(min(self.total, other.total), min(self.available, other.available))


class _MemoryFiles(NamedTuple):
    """One version of cgroups tells about memory under these names."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # lines of memory.stat; the kernel drops these caches before it kills anything


_CGROUP_VERSIONS = (
    # Past memory.high nothing is killed, but a process is slowed down until it stands still.
    _MemoryFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    _MemoryFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_LIMIT_OF_ANCESTORS = "hierarchical_memory_limit"  # in version 1's memory.stat; it counts those that we cannot see
_FILES_THAT_COUNT_KILLS = ("memory.events", "memory.oom_control")


def host_memory(proc: Path = PROC) -> HostMemory:
    """Gives the machine's memory, or less where our cgroup or any of its ancestors has a limit."""
    return _memory_under(cgroup_folders("memory", proc))


def container_memory(proc: Path = PROC) -> HostMemory:
    """Gives the machine's memory or the container's, but not a Slurm job's. This is what Ray goes by."""
    return _memory_under(cgroup_folders("memory", proc)[-1:])


def oom_kills(proc: Path = PROC) -> int:
    """Counts the processes that the kernel has killed for lack of memory: in our cgroup, or else on the machine."""
    files = [folder / name for folder in cgroup_folders("memory", proc) for name in _FILES_THAT_COUNT_KILLS]
    for file in [*files, proc / "vmstat"]:
        with contextlib.suppress(OSError, KeyError):
            return read_counters(file)["oom_kill"]
    return 0


def host_cores(proc: Path = PROC) -> int:
    """Gives the number of cores that this process may run on, or its cgroups' smallest quota where that is less."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # which also shows a cgroup's cpuset
        cores = len(os.sched_getaffinity(0))
    for folder in cgroup_folders("cpu", proc):
        with contextlib.suppress(OSError):  # this cgroup has no such controller
            quota, period = _cpu_quota(folder)
            if quota.isdecimal():  # and not "max" or -1
                cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def _memory_under(folders: list[Path]) -> HostMemory:
    machine = psutil.virtual_memory()
    memory = HostMemory(machine.total, machine.available)
    for folder in folders:
        for files in _CGROUP_VERSIONS:
            with contextlib.suppress(OSError, ValueError):  # it is of the other version, or has no limit
                memory = memory.within(_cgroup_memory(folder, files))
    return memory


def _cgroup_memory(folder: Path, files: _MemoryFiles) -> HostMemory:
    usage = int((folder / files.usage).read_text())
    statistics = read_counters(folder / "memory.stat")
    written = [(folder / name).read_text().strip() for name in files.limits if (folder / name).exists()]
    limits = [int(text) for text in written if text != "max"]
    if _LIMIT_OF_ANCESTORS in statistics:
        limits.append(statistics[_LIMIT_OF_ANCESTORS])
    limit = min(limits)
    used = usage - sum(statistics.get(name, 0) for name in files.reclaimable)
    return HostMemory(total=limit, available=max(0, limit - used))


def _cpu_quota(folder: Path) -> list[str]:
    """Gives the microseconds for which a cgroup may run in each period, and those of the period."""
    if (folder / "cpu.max").exists():
        return (folder / "cpu.max").read_text().split()
    return [(folder / name).read_text().strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
