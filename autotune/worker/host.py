"""The memory and the cores that this process may use, also inside a container."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil


class HostMemory(NamedTuple):
    """These are the bytes of memory that this process's host has, and those that are still to be had."""

    total: int
    available: int


class _CgroupFiles(NamedTuple):
    """One version of cgroups tells a container's memory under these names."""

    limit: str
    usage: str
    cache_line: str  # of memory.stat; it counts the cache that can be dropped


_CGROUP_VERSIONS = (
    _CgroupFiles("memory.max", "memory.current", "inactive_file"),
    _CgroupFiles("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> HostMemory:
    """Gives the machine's memory, or the container's where that is less."""
    machine = psutil.virtual_memory()
    for files in _CGROUP_VERSIONS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such cgroup, or no limit
            container = _container_memory(cgroup, files)
            return HostMemory(min(machine.total, container.total), min(machine.available, container.available))
    return HostMemory(machine.total, machine.available)


def _container_memory(cgroup: Path, files: _CgroupFiles) -> HostMemory:
    limit = int((cgroup / files.limit).read_text())
    usage_file = cgroup / files.usage
    statistics = dict(line.split() for line in usage_file.with_name("memory.stat").read_text().splitlines())
    used = int(usage_file.read_text()) - int(statistics[files.cache_line])
    return HostMemory(total=limit, available=limit - used)


def host_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Gives the number of cores that this process may run on, or its container's quota where that is less."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # no such cgroup, or no quota
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        return max(1, min(cores, quota // period))
    return cores
