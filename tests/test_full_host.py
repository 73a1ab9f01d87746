"""Ranks that really fill a real cgroup, as under Slurm and in a container on a Ray cluster."""

import contextlib
import os
import subprocess
import time

import psutil
import pytest
from conftest import Bench, open_bench
from ray_cluster import ray_cluster
from support import wait_until

from autotune.launch.pool import Pool
from autotune.spec.units import GIB
from autotune.worker.cgroups import cgroup_folders

LIMIT = 3 * GIB
KNOBS = {"optimizer": "adamw_torch"}


@pytest.fixture
def job():
    """A cgroup below our own, with a limit, and with the cgroup `task` in it."""
    own = next(iter(cgroup_folders("memory")), None)
    if not (own and os.access(own, os.W_OK) and (own / "memory.limit_in_bytes").exists()):
        pytest.skip("needs version 1's memory controller, and the right to make a cgroup")
    job = own / f"job_{os.getpid()}"
    (job / "task").mkdir(parents=True)
    (job / "memory.limit_in_bytes").write_text(str(LIMIT))
    yield job
    for folder in (job / "task", job):
        wait_until(lambda folder=folder: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def inside(cgroup):
    return ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"]


def fill_the_host(bench, folder, pause, is_watched):
    """Runs a trial that takes ever more memory, and gives its record and how often it was launched."""
    folder.mkdir()

    def model():
        import torch

        if "LOCAL_SIZE" in os.environ:  # in a rank, and not in the probe
            with (folder / "ranks").open("a") as ranks:
                print(os.getpid(), file=ranks)
            while not (folder / "go").exists():
                time.sleep(0.05)
            held = []
            while len(held) < 400:
                held.append(b"x" * (16 << 20))
                time.sleep(pause)
        return torch.nn.Linear(4, 4)

    def batches(size):
        import torch

        return torch.ones(size, 4)

    workload = {"model": model, "batches": batches, "loss": lambda model, batch: model(batch).sum(), "seq_len": None}
    bench.start(bench.trial(KNOBS, **workload).model_copy(update={"host_memory_bytes": 4 * GIB}))
    launches = folder / "ranks"
    rank = psutil.Process(int(wait_until(lambda: launches.exists() and launches.read_text())))
    watcher = rank.parents()[2]  # above the two processes of its fork server
    if not is_watched:  # as when a rank pins a large buffer faster than any watch can follow
        watcher.suspend()
    (folder / "go").touch()
    try:
        wait_until(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            watcher.resume()
    return bench.finish(), len(launches.read_text().split())


def test_slurms_limit_is_seen_and_a_kill_by_the_kernel_is_host_oom_at_once(job, workers, tmp_path, monkeypatch):
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda words, **options: start([*inside(job / "task"), *words], **options))
    with open_bench(workers, tmp_path, 1) as bench:
        monkeypatch.undo()
        assert GIB < bench.hardware.host_free_bytes < LIMIT
        record, launches = fill_the_host(bench, tmp_path / "trial", pause=0, is_watched=False)
    assert (record.status, launches) == ("host_oom", 1)
    assert "the kernel killed" in record.reason


def test_on_a_cluster_we_act_before_rays_monitor_and_read_its_kill(job, workers, tmp_path, monkeypatch):
    shown_at_the_top = f'mount --bind {job} /sys/fs/cgroup/memory && exec "$@"'
    container = [*inside(job), "unshare", "--mount", "sh", "-c", shown_at_the_top, "sh"]
    monitor = {"RAY_memory_monitor_refresh_ms": "250", "RAY_memory_usage_threshold": "0.7"}
    with ray_cluster([{"num_cpus": 1}], monitor, container) as (address, environment, _):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        with contextlib.closing(Pool(address, tmp_path / "ray.log")) as pool:
            bench = Bench(pool, workers, tmp_path, 1)
            assert bench.hardware.host_free_bytes < 0.68 * LIMIT
            killed, launches = fill_the_host(bench, tmp_path / "unwatched", pause=0.05, is_watched=False)
            assert (killed.status, "Ray's memory monitor" in killed.reason, launches) == ("host_oom", True, 1)
            stopped, _ = fill_the_host(bench, tmp_path / "watched", pause=0.1, is_watched=True)
            assert (stopped.status, "while the ranks held" in stopped.reason) == ("host_oom", True)
