"""Starts and watches the ranks of one trial, survey or measurement on one machine."""

import contextlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Collection, Sequence

import psutil

from autotune.launch import gpus, host_room
from autotune.launch.host_use import HostUse
from autotune.launch.knob_variables import variables_of_knobs
from autotune.launch.node_state import NodeState, RankState
from autotune.launch.rank_environment import RankEnvironment
from autotune.launch.rank_servers import RankServers, variables_of_the_command
from autotune.launch.workers import Worker, Workers
from autotune.spec.atomic import write_json
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware
from autotune.spec.rank_files import RankFiles
from autotune.spec.rates import RatesRequest
from autotune.spec.record import RankReport
from autotune.spec.survey import SurveyRequest
from autotune.spec.trial import Trial
from autotune.spec.workload import Launch
from autotune.worker import calls
from autotune.worker.call import Call
from autotune.worker.host import oom_kills

Task = Trial | SurveyRequest | RatesRequest

_CHECK_SECONDS = 0.05  # between two looks at the host's memory, which can grow fast
_EXIT_SECONDS = 60  # for a killed rank to go; its GPU is free only then
_DYING_SECONDS = 2  # from a kill by the kernel until we hear of it
_MAX_LOG_BYTES = 1 << 20  # per rank and call, so that a flood of output cannot stall the watch


def host_limit_of(task: Task) -> int | None:
    """Gives the host memory that the ranks of one node may hold. A survey has no limit."""
    return None if isinstance(task, SurveyRequest) else task.host_memory_bytes


class Node:
    """One machine's share of a slot. Ray runs it as an actor."""

    def __init__(self, ranks: RankEnvironment, gpu_ids: Sequence[int | str]) -> None:
        """`gpu_ids` are the GPUs that Ray has reserved for this node's ranks."""
        self._python = ranks.python
        self._gpu_ids = gpus.in_order(gpu_ids, ranks.variables)
        self._environment = ranks.on_node(os.environ, self._gpu_ids)
        self._servers = RankServers(self._environment, ranks.python)
        self._script = ranks.script
        self._builds: dict[str, Worker[None]] = {}  # by builder, until their outcome is asked for
        # For the task under way:
        self._workers: Workers
        self._files: RankFiles
        self._ranks: dict[int, Worker[None]] = {}
        self._log_offsets: dict[int, int] = {}
        self._started = 0.0
        self._host_limit: int | None = None
        self._host_use = HostUse()
        self._host_ran_out = False
        self._oom_kills_before = 0

    def hardware(self) -> Hardware:
        """Describes this machine's devices. It is the first thing that a node is asked."""
        if self._python and not shutil.which(self._python):
            raise BadInput(
                f"python: node {socket.gethostname()} has no {self._python}. "
                "The environment must be at the same path on every node."
            )
        found = self._usual_workers().start(calls.DESCRIBE_HARDWARE, None).answer()
        room = min(found.host_free_bytes or 0, host_room.room_under_rays_monitor(os.environ))
        limits = {"host_free_bytes": max(1, room)}  # none at all would stand for no limit
        if found.device == "cpu":
            limits["free_bytes"] = limits["host_free_bytes"]
        return found.model_copy(update=limits)

    def has_gpus(self) -> bool:
        """Tells whether this machine has GPUs, usable or not."""
        return gpus.are_installed()

    def describe_ops(self, hardware: Hardware) -> dict[str, str]:
        """Says of each of DeepSpeed's ops whether it is built on this machine, or can be."""
        return self._usual_workers().start(calls.DESCRIBE_OPS, hardware).answer()

    def built_ops(self, builders: list[str]) -> list[str]:
        """Names those of the ops that need no compiler any more on this machine."""
        return self._usual_workers().start(calls.FIND_BUILT_OPS, builders).answer()

    def start_build(self, builder: str) -> None:
        """Starts to build an op beside any others, unless that is under way."""
        if builder not in self._builds:
            self._builds[builder] = self._usual_workers().start(calls.BUILD_OP, builder)

    def is_building(self) -> bool:
        """Tells whether any build still runs."""
        return not all(build.ended.is_set() for build in self._builds.values())

    def build_op(self, builder: str, seconds: float) -> bool:
        """Tells after at most `seconds` whether the op is built. Until it is, call again or call `abandon_build`."""
        self.start_build(builder)
        if not self._builds[builder].ended.wait(seconds):
            return False
        self._builds.pop(builder).answer()
        return True

    def abandon_build(self, builder: str) -> None:
        """Kills the op's build, if it is under way."""
        if builder in self._builds:
            self._builds.pop(builder).kill()

    def visible_gpus(self) -> list[str]:
        """Names the GPUs that Ray has given to this node."""
        return self._gpu_ids

    def free_port(self, address: str) -> int:
        """Gives a port that is free now at one of this machine's addresses."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family) as probe:
            probe.bind((address, 0))
            return int(probe.getsockname()[1])

    def start(self, task: Task, ranks: range, rendezvous: str | None) -> None:
        """Starts this node's ranks. Without a `rendezvous` all are here, meet through a file, and open no port."""
        launch = _launch_of(task)
        variables = variables_of_the_command(launch)
        if isinstance(task, Trial):
            variables |= variables_of_knobs(task.knobs, self._environment | variables)
        self._workers = self._servers.serving(variables, is_script=launch is not None)
        self._files = RankFiles(tempfile.mkdtemp(dir=self._workers.scratch))
        write_json(self._files.task, task)
        self._started = time.time()
        self._host_limit = host_limit_of(task)
        self._host_use = HostUse()
        self._host_ran_out = False
        self._oom_kills_before = oom_kills()
        self._log_offsets = dict.fromkeys(ranks, 0)

        variables.update(WORLD_SIZE=str(task.gpus), LOCAL_WORLD_SIZE=str(len(ranks)), LOCAL_SIZE=str(len(ranks)))
        if not rendezvous:
            rendezvous = (self._files.folder / "rendezvous").as_uri()
            variables.update(GLOO_SOCKET_IFNAME=_loopback(), NCCL_SOCKET_IFNAME=_loopback())
        request = calls.RankRequest(folder=str(self._files.folder), rendezvous=rendezvous)
        self._ranks = {}
        for local_rank, rank in enumerate(ranks):
            self._ranks[rank] = self._workers.start(
                _call_of(task),
                request,
                environment=variables | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)},
                log=self._files.log(rank),
            )
        self._host_use.follow(self._running_pids)

    def watch(self, seconds: float) -> NodeState:
        """Gives the state after `seconds`, or as soon as the task is over on this machine."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._check_host_memory()
            if self._is_over():
                break
            time.sleep(_CHECK_SECONDS)
        if self._host_ran_out and self._kernel_has_killed():
            self._wait_for_a_death()
        return self._state()

    def stop(self) -> NodeState:
        """Kills the ranks that still run, and gives the last state."""
        self._host_use.close()
        running = {rank: worker for rank, worker in self._ranks.items() if not worker.ended.is_set()}
        for worker in running.values():
            worker.kill()
        for worker in running.values():
            worker.ended.wait(_EXIT_SECONDS)
        state = self._state(stopped=running)
        shutil.rmtree(self._files.folder, ignore_errors=True)
        return state

    def close(self) -> None:
        """Ends the fork servers, which otherwise end with this process."""
        self._servers.close()

    def _usual_workers(self) -> Workers:
        """Probes and builds use the server of the first task, which so finds it ready."""
        return self._servers.serving(variables_of_the_command(self._script), is_script=self._script is not None)

    def _running_pids(self) -> list[int]:
        return [worker.pid for worker in self._ranks.values() if worker.pid and worker.exit_code is None]

    def _check_host_memory(self) -> None:
        is_over_the_limit = self._host_limit and self._host_use.peak_bytes > self._host_limit
        if is_over_the_limit or host_room.is_nearly_full(os.environ):
            self._host_ran_out = True

    def _kernel_has_killed(self) -> bool:
        return oom_kills() > self._oom_kills_before

    def _wait_for_a_death(self) -> None:
        """Stopping the ranks now would hide whether the kernel chose one of them, or another trial's."""
        until = time.monotonic() + _DYING_SECONDS
        while time.monotonic() < until and not any(worker.ended.is_set() for worker in self._ranks.values()):
            time.sleep(_CHECK_SECONDS)

    def _is_over(self) -> bool:
        reports = [self._report(rank) for rank, worker in self._ranks.items() if worker.ended.is_set()]
        has_failed = any(report is None or report.failure for report in reports)
        return self._host_ran_out or has_failed or len(reports) == len(self._ranks)

    def _report(self, rank: int) -> RankReport | None:
        path = self._files.report(rank)
        return RankReport.model_validate_json(path.read_bytes()) if path.exists() else None

    def _state(self, stopped: Collection[int] = ()) -> NodeState:
        ranks = []
        last_progress = self._started
        for rank, worker in self._ranks.items():
            # Read in this order, an exit status never comes without the report that was written before it.
            exit_code = None if rank in stopped else worker.exit_code
            phase = None
            with contextlib.suppress(FileNotFoundError):
                phase = self._files.phase(rank).read_text().strip()
                last_progress = max(last_progress, self._files.phase(rank).stat().st_mtime)
            ranks.append(RankState(rank, self._report(rank), exit_code, phase, self._new_log(rank)))
        return NodeState(
            ranks,
            quiet_seconds=time.time() - last_progress,
            host_peak_bytes=self._host_use.peak_bytes,
            host_ran_out=self._host_ran_out,
            lost_its_workers=not self._workers.is_alive,
            kernel_has_killed=self._kernel_has_killed(),
        )

    def _new_log(self, rank: int) -> bytes:
        try:
            with self._files.log(rank).open("rb") as log:
                log.seek(self._log_offsets[rank])
                text = log.read(_MAX_LOG_BYTES)
        except FileNotFoundError:
            return b""
        self._log_offsets[rank] += len(text)
        return text


def _call_of(task: Task) -> Call[calls.RankRequest, None]:
    if isinstance(task, Trial):
        return calls.RUN_RANK
    return calls.SURVEY_RANK if isinstance(task, SurveyRequest) else calls.MEASURE_RANK


def _launch_of(task: Task) -> Launch | None:
    if not isinstance(task, Trial):
        return task.launch
    return task.script.launch if task.script else None


def _loopback() -> str:
    return "lo" if "lo" in psutil.net_if_addrs() else "lo0"
