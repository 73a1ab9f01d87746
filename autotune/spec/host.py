"""The memory and the cores that this process may use, also inside a container."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_FILES = (  # the limit, the usage, and the line of memory.stat that counts cache which can be dropped
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


class HostMemory(NamedTuple):
    total: int
    available: int


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> HostMemory:
    memory = psutil.virtual_memory()
    for limit_file, usage_file, cache in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such cgroup, or no limit
            limit, used = int((cgroup / limit_file).read_text()), int((cgroup / usage_file).read_text())
            stat = (cgroup / usage_file).with_name("memory.stat").read_text()
            used -= int(dict(line.split() for line in stat.splitlines())[cache])
            return HostMemory(min(memory.total, limit), min(memory.available, limit - used))
    return HostMemory(memory.total, memory.available)


def host_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        return max(1, min(cores, quota // period))
    return cores
