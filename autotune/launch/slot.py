"""Runs one trial, survey or measurement at a time on the devices that are held for it."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from autotune.knobs.families.compile import COMPILE
from autotune.launch import failures
from autotune.launch.failures import MachineError, SuspectedMachineError, TrialEnd
from autotune.launch.node import Task, host_limit_of
from autotune.launch.node_state import NodeState, ranks_of
from autotune.launch.records import make_rates_reply, make_record, make_survey_reply
from autotune.spec.errors import MachineLost, RunFailed, WorkerKilled, is_full_disk
from autotune.spec.optimizer_config import ops_needed
from autotune.spec.rank_files import RankFiles
from autotune.spec.rates import RatesReply, RatesRequest
from autotune.spec.record import Record
from autotune.spec.survey import SurveyReply, SurveyRequest
from autotune.spec.trial import Trial
from autotune.spec.units import counted, format_duration

_STOPPED = "the run was stopped"
_WATCH_SECONDS = 0.5  # how long a node is left to itself, and so how soon a cancel is noticed
_ECHO_SECONDS = 1.0  # for the rank that died first to finish its report, when only its echoes have been seen
_ANSWER_SECONDS = 120.0  # after which a node counts as lost; it may itself wait a minute for a rank to go
_MAX_CAUSE_CHARACTERS = 300  # of a failed build; the log has the rest


@dataclass(frozen=True)
class _Order:
    """What a slot is to run, and on which terms."""

    task: Task
    name: str  # for messages
    logs: RankFiles  # on the tuner's machine
    patience: float  # the seconds for which the ranks may stay in one phase
    cancelled: threading.Event


@dataclass(frozen=True)
class _Attempt:
    """One launch of the ranks, after all of them have gone."""

    started_at: float
    nodes: list[NodeState]
    stopped: TrialEnd | None  # why we stopped them, if they did not end by themselves


class Slot:
    """The devices of one trial, on one node or several. They are held for the whole run."""

    def __init__(
        self,
        nodes: list[Any],
        addresses: list[str],
        devices: list[str],
        cores_here: int,
        start_nodes: Callable[[], list[Any]] = list,
    ) -> None:
        """`start_nodes` gives new actors on the same devices."""
        self.nodes = nodes  # actors of `Node`
        self.devices = devices
        self.cores_here = cores_here  # that it holds of the tuner's own machine
        self._addresses = addresses
        self._start_nodes = start_nodes
        self._last_seen: list[NodeState] = []  # of the attempt under way
        self._build_problems: dict[str, str | None] = {}  # by op; None for one that was built

    def run(self, number: int, trial: Trial, folder: Path, patience: float, cancelled: threading.Event) -> Record:
        """Builds the ops that a trial needs, runs it, and gives its record. The ranks' logs go to `folder`."""
        ops = ops_needed(trial.ds_config, trial.knobs) + COMPILE.ops_needed(trial.knobs)
        self.start_builds(ops)
        problems = {op: self.build(op, cancelled) for op in ops}  # all of them, so that none goes on beside a trial
        for op, problem in problems.items():
            if not problem:
                continue
            fields = {"number": number, "launched": False, "reason": problem, **trial.record_fields()}
            if cancelled.is_set():
                return Record(status="interrupted", **fields)
            return Record(status="invalid", broken_op=op, **fields)
        order = _Order(trial, f"Trial {number}", RankFiles(folder), patience, cancelled)
        attempt, end = self._run_with_retries(order)
        seconds = time.time() - attempt.started_at
        return make_record(
            number, trial, attempt.nodes, end, seconds=seconds, started_at=attempt.started_at, devices=self.devices
        )

    def survey(self, request: SurveyRequest, folder: Path, patience: float, cancelled: threading.Event) -> SurveyReply:
        """Runs a survey. No op is built first, since it uses torch's Adam where it can. Logs go to `folder`."""
        order = _Order(request, "The survey", RankFiles(folder), patience, cancelled)
        attempt, end = self._run_with_retries(order)
        return make_survey_reply(attempt.nodes, end)

    def measure(self, request: RatesRequest, folder: Path, patience: float, cancelled: threading.Event) -> RatesReply:
        """Measures the devices' rates. It is tried only once, since a run can do without. Logs go to `folder`."""
        attempt = self._attempt(_Order(request, "The measurement", RankFiles(folder), patience, cancelled))
        try:
            failure = failures.find_failure(attempt.nodes, host_limit_of(request))
        except MachineError as error:
            return RatesReply(reason=_first_line(error))
        return make_rates_reply(attempt.nodes, failure or attempt.stopped or TrialEnd("ok"))

    def start_builds(self, ops: list[str]) -> None:
        """Starts to build these ops side by side on every node. `build` gives the outcome of each."""
        untried = [op for op in ops if op not in self._build_problems]
        if untried:
            ray.get([node.start_build.remote(op) for op in untried for node in self.nodes], timeout=_ANSWER_SECONDS)

    def build(self, op: str, cancelled: threading.Event) -> str | None:
        """Builds an op on every node, and says why it is not built if it is not. A failed build is not tried again."""
        if op in self._build_problems:
            return self._build_problems[op]
        building = self.nodes
        try:
            while building and not cancelled.is_set():
                built = ray.get([node.build_op.remote(op, _WATCH_SECONDS) for node in building])
                building = [node for node, is_built in zip(building, built, strict=True) if not is_built]
        except ray.exceptions.RayTaskError as error:
            if is_full_disk(error.cause):
                raise
            if isinstance(error.cause, WorkerKilled):
                raise MachineLost(f"The build of {op} was killed.") from None
            print(error, flush=True)
            cause = _first_line(error.cause)[:_MAX_CAUSE_CHARACTERS]
            self._build_problems[op] = f"DeepSpeed's {op} failed (see logs/ray.log): {cause}"
        if not building:
            self._build_problems[op] = None
            return None
        ray.get([node.abandon_build.remote(op) for node in building])
        return self._build_problems.get(op, _STOPPED)

    def _run_with_retries(self, order: _Order) -> tuple[_Attempt, TrialEnd]:
        """Launches the ranks until they end for a reason that is not the machine's, and gives that last attempt."""
        attempts = 0
        while True:
            attempt = self._attempt(order)
            attempts += 1
            try:
                failure = failures.find_failure(attempt.nodes, host_limit_of(order.task))
                return attempt, failure or attempt.stopped or TrialEnd("ok")
            except MachineError as raised:
                error = raised

            cause = _first_line(error)
            with order.logs.log(0).open("a") as log:
                print(f"autotune: attempt {attempts} ended through a fault of the machine: {cause}", file=log)
            if attempts >= error.max_attempts:
                if isinstance(error, SuspectedMachineError):
                    return attempt, error.end
                raise RunFailed(f"{order.name} could not run in {counted(attempts, 'attempt')}: {cause}.")
            if order.cancelled.wait(error.pause_seconds * (attempts - 1)):
                return attempt, TrialEnd("interrupted", _STOPPED)

    def _attempt(self, order: _Order) -> _Attempt:
        started_at = time.time()
        self._last_seen = []
        try:
            stopped, nodes = self._launch(order)
        except ray.exceptions.OutOfMemoryError:
            return self._after_rays_kill(started_at)
        if stopped and failures.is_only_an_echo(nodes):  # ranks that we stop one after another see each other go
            nodes = []
        return _Attempt(started_at, nodes, stopped)

    def _launch(self, order: _Order) -> tuple[TrialEnd | None, list[NodeState]]:
        try:
            self._start_on_live_nodes(order.task)
            stopped = self._watch(order)
        except Exception:
            with contextlib.suppress(ray.exceptions.RayError):  # which would hide why the actor has gone
                self._stop(order)
            raise
        return stopped, self._stop(order)

    def _stop(self, order: _Order) -> list[NodeState]:
        return self._collect([node.stop.remote() for node in self.nodes], order.logs)

    def _after_rays_kill(self, started_at: float) -> _Attempt:
        """A cluster's memory monitor has killed one of our actors, and its ranks with it."""
        self._replace_nodes()
        reason = "Ray's memory monitor killed the ranks, because their node was running out of host memory"
        ranks = ranks_of(self._last_seen)
        end = TrialEnd("host_oom", reason, 0, ranks[0].phase if ranks else None)
        return _Attempt(started_at, self._last_seen, end)

    def _replace_nodes(self) -> None:
        for node in self.nodes:
            ray.kill(node)
        self.nodes = self._start_nodes()

    def _start_on_live_nodes(self, task: Task) -> None:
        try:
            self._start(task)
        except ray.exceptions.OutOfMemoryError:  # the actor was killed while idle, which is not this task's doing
            self._replace_nodes()
            self._start(task)

    def _start(self, task: Task) -> None:
        rendezvous = self._rendezvous()
        ranks_per_node = task.gpus // len(self.nodes)
        starts = []
        for position, node in enumerate(self.nodes):
            first_rank = position * ranks_per_node
            starts.append(node.start.remote(task, range(first_rank, first_rank + ranks_per_node), rendezvous))
        ray.get(starts, timeout=_ANSWER_SECONDS)

    def _rendezvous(self) -> str | None:
        """Gives the address at which the ranks of several nodes meet. Those of one node need none."""
        if len(self.nodes) == 1:
            return None
        address = self._addresses[0]
        port = ray.get(self.nodes[0].free_port.remote(address), timeout=_ANSWER_SECONDS)
        host = f"[{address}]" if ":" in address else address
        return f"tcp://{host}:{port}"

    def _watch(self, order: _Order) -> TrialEnd | None:
        """Waits until the ranks have ended or one has failed, or else says why they must be stopped."""
        while True:
            nodes = self._collect([node.watch.remote(_WATCH_SECONDS) for node in self.nodes], order.logs)
            if failures.is_only_an_echo(nodes):
                time.sleep(_ECHO_SECONDS)
            ranks = ranks_of(nodes)
            unfinished = [rank for rank in ranks if not rank.report]
            has_failed = any(rank.has_failed for rank in ranks) or any(node.host_ran_out for node in nodes)
            if has_failed or not unfinished:
                return None
            if order.cancelled.is_set():
                return TrialEnd("interrupted", _STOPPED)
            if min(node.quiet_seconds for node in nodes) > order.patience:
                stuck = unfinished[0]
                reason = f"no progress for {format_duration(order.patience)} in {stuck.phase or 'start_up'}"
                return failures.explain_a_hang(nodes, TrialEnd("timeout", reason, stuck.rank, stuck.phase))

    def _collect(self, answers: list[Any], logs: RankFiles) -> list[NodeState]:
        """Waits for the nodes' states, and brings the logs home: the nodes need not share a file system with us."""
        nodes: list[NodeState] = ray.get(answers, timeout=_ANSWER_SECONDS)
        for rank in ranks_of(nodes):
            with logs.log(rank.rank).open("ab") as log:
                log.write(rank.new_log)
        self._last_seen = nodes
        return nodes


def _first_line(error: BaseException) -> str:
    return str(error).strip().splitlines()[0]
