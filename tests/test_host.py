"""The host's limits as Slurm and containers set them, and what ranks are found to hold of them."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest
from support import GPU, SHALLOW, make_space, wait_until

from autotune.launch import host_room
from autotune.launch.estimator import Estimator
from autotune.launch.failures import MachineError, TrialEnd, explain_a_hang, find_failure
from autotune.launch.host_use import HostUse, held_bytes, with_descendants
from autotune.launch.node_state import NodeState, RankState
from autotune.spec.record import Failure, RankReport
from autotune.spec.units import GIB, MIB
from autotune.tuning.local import local_workers
from autotune.worker.host import HostMemory, container_memory, host_cores, host_memory, oom_kills


def kernel_files(folder, cgroup, mounts, files):
    """Writes what /proc and /sys would show, and gives the stand-in for /proc."""
    lines = [f"1 0 0:1 {root} {folder}/{place} rw shared:1 - {kind}" for root, place, kind in mounts]
    for name, text in ({"proc/self/cgroup": cgroup, "proc/self/mountinfo": "\n".join(lines)} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder / "proc"


def version_2(path, limit, usage, high="max"):
    statistics = "anon 1\nactive_file 100\ninactive_file 50\nslab_reclaimable 10\nshmem 40"
    files = {"memory.max": limit, "memory.high": high, "memory.current": usage, "memory.stat": statistics}
    return {f"cgroup/{path}/{name}": text for name, text in files.items()}


def test_slurms_limits_stand_on_an_ancestor_in_version_2(tmp_path):
    files = version_2("slurm", 5000, 4900) | version_2("slurm/job", 1000, 700) | version_2("slurm/job/task", "max", 300)
    files |= {"cgroup/slurm/job/cpu.max": "150 100", "cgroup/slurm/job/task/cpu.max": "max 100"}
    files |= {"cgroup/slurm/job/task/memory.events": "oom 9\noom_kill 3", "proc/vmstat": "oom_kill 8"}
    proc = kernel_files(tmp_path, "0::/slurm/job/task", [("/", "cgroup", "cgroup2 cgroup2 rw")], files)
    # The job's limit is the smallest, but other jobs have left less than that of their common one.
    assert (host_memory(proc), host_cores(proc), oom_kills(proc)) == ((1000, 260), 1, 3)
    assert container_memory(proc).total == psutil.virtual_memory().total


def test_a_container_sees_its_limit_at_the_top_and_memory_high_counts(tmp_path):
    proc = kernel_files(tmp_path, "0::/", [("/", "cgroup", "cgroup2 cgroup2 rw")], version_2(".", 2000, 700, high=1000))
    assert host_memory(proc) == container_memory(proc) == (1000, 460)


@pytest.mark.parametrize(("root", "job"), [("/", "slurm/job"), ("/slurm", "job")])
def test_version_1_beside_an_empty_version_2(tmp_path, root, job):
    files = {
        f"memory/{job}/memory.limit_in_bytes": 1000,
        f"memory/{job}/memory.usage_in_bytes": 700,
        f"memory/{job}/memory.stat": "total_active_file 100\ntotal_inactive_file 50",
        f"memory/{job}/task/memory.oom_control": "oom_kill_disable 0\noom_kill 2",
        f"cpu/{job}/cpu.cfs_quota_us": 100,
        f"cpu/{job}/cpu.cfs_period_us": 100,
        f"cpu/{job}/task/cpu.cfs_quota_us": -1,
        f"cpu/{job}/task/cpu.cfs_period_us": 100,
    }
    mounts = [
        ("/", "unified", "cgroup2 cgroup2 rw"),
        (root, "memory", "cgroup cgroup rw,memory"),
        (root, "cpu", "cgroup cgroup rw,cpu,cpuacct"),
    ]
    proc = kernel_files(tmp_path, "2:memory:/slurm/job/task\n1:cpu,cpuacct:/slurm/job/task\n0::/", mounts, files)
    assert (host_memory(proc), host_cores(proc), oom_kills(proc)) == ((1000, 450), 1, 2)


def test_a_system_without_cgroups_has_the_machines_memory(tmp_path):
    assert (host_memory(tmp_path).total, oom_kills(tmp_path)) == (psutil.virtual_memory().total, 0)


@pytest.mark.parametrize(
    ("settings", "room"),
    [
        ({}, 130),
        ({"RAY_memory_usage_threshold": "0.75"}, -70),
        ({"RAY_memory_usage_threshold": "0.75", "RAY_min_memory_free_bytes": "10"}, 170),
        ({"RAY_memory_monitor_refresh_ms": "0"}, 200),
    ],
)
def test_ranks_are_stopped_before_rays_monitor_would_kill_them(monkeypatch, settings, room):
    monkeypatch.setattr(host_room, "container_memory", lambda: HostMemory(1000, 200))
    assert host_room.room_under_rays_monitor(settings) == pytest.approx(room, abs=1)
    assert host_room.is_nearly_full(settings) == (room < 0)


RANK = """
import mmap, os, sys
def mapped(path):
    memory = mmap.mmap(os.open(path, os.O_RDONLY), 0, prot=mmap.PROT_READ)
    sum(memory[::4096])
    return memory
checkpoint, shared = mapped(sys.argv[1]), mapped(sys.argv[2])
weights = b"w" * (50 << 20)
if os.fork() == 0:
    batches = b"b" * (30 << 20)
    print(flush=True)
sys.stdin.read()
"""


def test_a_checkpoint_does_not_count_a_shared_page_counts_once_and_a_loaders_worker_counts(tmp_path):
    if subprocess.getoutput(f"stat --file-system --format=%T {tmp_path}") == "tmpfs":
        pytest.skip("a file in memory cannot be reclaimed")
    (tmp_path / "checkpoint").write_bytes(b"c" * 200 * MIB)
    shared = os.memfd_create("shared")
    os.write(shared, b"s" * 100 * MIB)
    command = [sys.executable, "-S", "-c", RANK, tmp_path / "checkpoint", f"/dev/fd/{shared}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [shared]}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"\n"
        expected = pytest.approx((100 + 2 * (50 + 30)) * MIB, abs=20 * MIB)
        assert held_bytes(with_descendants([first.pid, second.pid])) == expected
        with contextlib.closing(HostUse()) as use:
            use.follow(lambda: [first.pid, second.pid])
            assert wait_until(lambda: use.peak_bytes) == expected
    os.close(shared)


def after_a_kill(*ranks):
    return [NodeState(list(ranks), 0, 100, False, False, kernel_has_killed=True)]


def test_what_a_kill_by_the_kernel_explains():
    def failed(message):
        return RankState(1, RankReport(failure=Failure(message=message)), 1, "forward", b"")

    running = RankState(0, None, None, "forward", b"")
    lost_a_worker = failed("DataLoader worker (pid 7) is killed by signal: Killed.")
    assert find_failure(after_a_kill(running, lost_a_worker), GIB).status == "host_oom"
    assert explain_a_hang(after_a_kill(running), TrialEnd("timeout")).status == "host_oom"
    assert find_failure(after_a_kill(running), GIB) is None  # it was someone else's process
    assert find_failure(after_a_kill(failed("CUDA out of memory")), GIB).status == "oom"
    with pytest.raises(MachineError):  # a small trial beside the one that filled the host is tried again
        find_failure([NodeState([running], 0, 100, True, False, kernel_has_killed=True)], GIB)
    with pytest.raises(MachineError):
        find_failure([NodeState([RankState(0, None, -9, None, b"")], 0, 100, False, False)], GIB)


def test_a_host_limit_above_what_the_job_has_is_lowered_and_said():
    setup = make_space(host_memory="100GiB").setup
    assert setup.host_memory_bytes == int(0.95 * 8 * GIB)
    assert "The host has only 8.00 GiB free, so the limit is lower than --host-memory." in setup.notes


def test_a_dry_run_under_a_limit_on_address_space_gives_the_same_peak(workers, tmp_path):
    space = make_space(GPU, precision="bf16", model=SHALLOW | {"vocab_size": 2**26})  # its embedding has 8 GiB
    limited = tmp_path / "python"
    limited.write_text(f'#!/bin/sh\nulimit -v {12 * GIB // 1024}\nexec {sys.executable} "$@"')
    limited.chmod(0o755)
    with contextlib.closing(local_workers(python=str(limited))) as limited_workers:
        estimate = Estimator(limited_workers)(space.setup, space.baseline)
    assert estimate.peak_bytes == Estimator(workers)(space.setup, space.baseline).peak_bytes > 12 * GIB
