"""Starts and watches the ranks of one trial on one machine. Ray runs it as an actor."""

import contextlib
import os
import shutil
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from autotune.launch.workers import Worker, Workers
from autotune.spec.facts import DeviceKind, Hardware
from autotune.spec.host import host_memory
from autotune.spec.record import RankReport
from autotune.spec.trial import Trial
from autotune.store.atomic import write_json

_CHECK_SECONDS = 0.05
_LAST_FREE_SHARE = 0.03  # of the machine's memory: below it, the kernel is about to kill something
_MOST_LOG_BYTES = 1 << 20  # per rank and call


@dataclass(frozen=True)
class RankState:
    rank: int
    report: RankReport | None
    exit_code: int | None  # None while it runs, and if we stopped it
    phase: str | None
    new_log: bytes

    @property
    def has_failed(self) -> bool:
        return self.report.failure is not None if self.report else self.exit_code is not None


@dataclass(frozen=True)
class NodeState:
    ranks: list[RankState]
    quiet_seconds: float  # since any rank last began a phase
    host_bytes: int  # the most that the ranks held together
    host_ran_out: bool
    lost_its_workers: bool


class Node:
    def __init__(self, device: DeviceKind, threads: int, environment: dict[str, str], inherit: bool) -> None:
        """Ranks get `environment`. With `inherit`, it is laid over this machine's own, less what Ray added."""
        own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} if inherit else {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if device == "cuda" else ""
        self._environment = own | environment | {"OMP_NUM_THREADS": str(threads), "DS_ACCELERATOR": device}
        self._environment["CUDA_VISIBLE_DEVICES"] = visible
        # A fork is unsafe once CUDA is initialised, which importing DeepSpeed can do.
        self._preload = "autotune.training.preload" if device == "cpu" else None
        self._workers = Workers(self._environment, self._preload)
        self._ranks: dict[int, Worker] = {}
        self._folder = self._workers.scratch
        self._log_offsets: dict[int, int] = {}
        self._build: Worker | None = None
        self._started = 0.0
        self._host_bytes = 0
        self._host_ran_out = False
        self._host_limit: int | None = None

    def hardware(self) -> Hardware:
        return Hardware(**self._workers.start("autotune.training.hardware:describe_hardware").answer())

    def build_op(self, builder: str, seconds: float) -> bool:
        """True once it is built. Until then, call again or call `abandon_build`."""
        self._revive()
        self._build = self._build or self._workers.start("autotune.training.ops:load_op", builder)
        if not self._build.ended.wait(seconds):
            return False
        build, self._build = self._build, None
        build.answer()
        return True

    def abandon_build(self) -> None:
        if self._build:
            self._build.kill()
            self._build = None

    def visible_gpus(self) -> list[str]:
        return list(filter(None, self._environment["CUDA_VISIBLE_DEVICES"].split(",")))

    def free_port(self, address: str) -> int:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return int(probe.getsockname()[1])

    def start(self, trial: Trial, ranks: range, rendezvous: str | None) -> None:
        """Without a `rendezvous`, all ranks are here. They then meet through a file, and open no port to outside."""
        self._revive()
        self._folder = Path(tempfile.mkdtemp(dir=self._workers.scratch))
        write_json(self._folder / "trial.json", trial)
        self._started, self._host_bytes, self._host_ran_out = time.time(), 0, False
        self._host_limit = trial.host_memory_bytes
        self._log_offsets = dict.fromkeys(ranks, 0)
        shared = {"WORLD_SIZE": trial.gpus, "LOCAL_WORLD_SIZE": len(ranks), "LOCAL_SIZE": len(ranks)}
        interfaces = {} if rendezvous else dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _loopback())
        self._ranks = {
            rank: self._workers.start(
                "autotune.training.rank:run_supervised",
                str(self._folder),
                rendezvous or (self._folder / "rendezvous").as_uri(),
                environment=_variables_of_the_command(trial)
                | interfaces
                | {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": local}).items()},
                log=self._folder / f"rank{rank}.log",
                fresh=trial.script is not None,
            )
            for local, rank in enumerate(ranks)
        }

    def watch(self, seconds: float) -> NodeState:
        """Returns after `seconds`, or as soon as the trial is over on this machine."""
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._is_over():
            time.sleep(_CHECK_SECONDS)
        return self._state()

    def stop(self) -> NodeState:
        running = {rank for rank, worker in self._ranks.items() if not worker.ended.is_set()}
        for rank in running:
            self._ranks[rank].kill()
        for rank in running:
            self._ranks[rank].ended.wait(60)  # a GPU is free only once its process has gone
        state = self._state(stopped=running)
        shutil.rmtree(self._folder, ignore_errors=True)
        return state

    def _revive(self) -> None:
        if not self._workers.is_alive:
            self._workers.close()
            self._workers = Workers(self._environment, self._preload)

    def _is_over(self) -> bool:
        held = 0
        for worker in self._ranks.values():
            with contextlib.suppress(psutil.Error):
                held += psutil.Process(worker.pid).memory_info().rss if worker.pid and worker.exit_code is None else 0
        self._host_bytes = max(self._host_bytes, held)
        memory = host_memory()
        if (self._host_limit and held > self._host_limit) or memory.available < _LAST_FREE_SHARE * memory.total:
            self._host_ran_out = True
        ended = [rank for rank, worker in self._ranks.items() if worker.ended.is_set()]
        has_failed = any((report := self._report(rank)) is None or report.failure for rank in ended)
        return self._host_ran_out or has_failed or len(ended) == len(self._ranks)

    def _report(self, rank: int) -> RankReport | None:
        path = self._folder / f"rank{rank}.json"
        return RankReport.model_validate_json(path.read_bytes()) if path.exists() else None

    def _state(self, stopped: set[int] | None = None) -> NodeState:
        ranks, last_progress = [], self._started
        for rank, worker in self._ranks.items():
            # Read in this order, an exit status never comes without the report that was written before it.
            exit_code = None if stopped and rank in stopped else worker.exit_code
            progress, phase = self._folder / f"rank{rank}.phase", None
            with contextlib.suppress(FileNotFoundError):
                phase, last_progress = progress.read_text().strip(), max(last_progress, progress.stat().st_mtime)
            ranks.append(RankState(rank, self._report(rank), exit_code, phase, self._new_log(rank)))
        quiet = time.time() - last_progress
        return NodeState(ranks, quiet, self._host_bytes, self._host_ran_out, not self._workers.is_alive)

    def _new_log(self, rank: int) -> bytes:
        with contextlib.suppress(FileNotFoundError), self._ranks[rank].log.open("rb") as log:
            log.seek(self._log_offsets[rank])
            text = log.read(_MOST_LOG_BYTES)
            self._log_offsets[rank] += len(text)
            return text
        return b""


def _variables_of_the_command(trial: Trial) -> dict[str, str]:
    """The allocator and NCCL read theirs before the script starts. The script's PYTHONPATH must not replace ours."""
    given = trial.script.launch.environment if trial.script else {}
    return {name: value for name, value in given.items() if name != "PYTHONPATH"}


def _loopback() -> str:
    return "lo" if "lo" in psutil.net_if_addrs() else "lo0"
