"""A slot is the devices of one trial, held for the whole run. It runs one trial at a time."""

import itertools
import threading
import time
from pathlib import Path
from typing import Any

import ray

from autotune.launch import failures
from autotune.launch.failures import Doubtful, Ending, MachineFault
from autotune.launch.node import NodeState
from autotune.launch.records import make_record
from autotune.spec.errors import MachineLost, RunFailed, is_full_disk
from autotune.spec.optimizer_block import ops_needed
from autotune.spec.record import Record
from autotune.spec.trial import Trial
from autotune.spec.units import format_duration

_STOPPED = "the run was stopped"
_WATCH_SECONDS = 0.5
_ECHO_SECONDS = 1.0
_ANSWER_SECONDS = 120.0


class Slot:
    def __init__(self, nodes: list[Any], addresses: list[str], devices: list[str], cores_here: int) -> None:
        self.nodes = nodes  # actors of `Node`
        self.devices = devices
        self.cores_here = cores_here  # that it holds of the tuner's own machine
        self._addresses = addresses
        self._ops: dict[str, str | None] = {}  # by builder: why its build failed

    def run(self, number: int, trial: Trial, folder: Path, patience: float, cancelled: threading.Event) -> Record:
        """`patience` is how many seconds the ranks may stay in one phase."""
        for attempt in itertools.count(1):
            states: list[NodeState] = []
            started = time.time()
            try:
                problems = (self.build(op, cancelled) for op in ops_needed(trial.ds_config, trial.knobs))
                if problem := next(filter(None, problems), None):
                    status = "interrupted" if cancelled.is_set() else "invalid"
                    fields = {"number": number, "status": status, "launched": False, "reason": problem}
                    return Record.model_validate(fields | trial.record_fields())
                started = time.time()
                stopped, states = self._supervise(trial, folder, patience, cancelled)
                ending = failures.name_ending(states, trial.host_memory_bytes) or stopped or Ending("ok")
                break
            except MachineFault as fault:
                cause = str(fault).strip().splitlines()[0]
                with (folder / "rank0.log").open("a") as log:
                    print(f"autotune: attempt {attempt} ended through a fault of the machine: {cause}", file=log)
                if attempt >= fault.attempts:
                    if not isinstance(fault, Doubtful):
                        raise RunFailed(f"Trial {number} could not run in {attempt} attempts: {cause}.") from None
                    ending = fault.ending
                elif cancelled.wait(fault.retry_seconds * (attempt - 1)):
                    ending = Ending("interrupted", _STOPPED)
                    break
        seconds = time.time() - started
        return make_record(number, trial, states, ending, seconds=seconds, started_at=started, devices=self.devices)

    def build(self, op: str, cancelled: threading.Event) -> str | None:
        """Why the op is not built, if it is not. Each is tried once."""
        nodes = [] if op in self._ops else self.nodes
        try:
            while nodes and not cancelled.is_set():
                built = ray.get([node.build_op.remote(op, _WATCH_SECONDS) for node in nodes])
                nodes = [node for node, is_built in zip(nodes, built, strict=True) if not is_built]
        except ray.exceptions.RayTaskError as error:
            if is_full_disk(error.cause):
                raise
            if "was killed by SIGKILL" in str(error.cause):
                raise MachineLost(f"The build of {op} was killed.") from None
            print(error, flush=True)
            cause = str(error.cause).strip().splitlines()[0][:300]
            self._ops[op] = f"DeepSpeed's {op} failed (see logs/ray.log): {cause}"
        ray.get([node.abandon_build.remote() for node in nodes])
        return self._ops.get(op, _STOPPED) if nodes else self._ops.setdefault(op, None)

    def _supervise(
        self, trial: Trial, folder: Path, patience: float, cancelled: threading.Event
    ) -> tuple[Ending | None, list[NodeState]]:
        """Why we stopped the ranks, if they did not end by themselves, and their last state."""
        stopped = None
        try:
            self._start(trial)
            while not stopped:
                states = self._collect("watch", folder, _WATCH_SECONDS)
                ranks = [rank for state in states for rank in state.ranks]
                if failures.is_only_an_echo(states):
                    time.sleep(_ECHO_SECONDS)  # the rank that died first may still be on its way out
                if any(rank.has_failed for rank in ranks) or any(state.host_ran_out for state in states):
                    break
                if all(rank.report for rank in ranks):
                    break
                if cancelled.is_set():
                    stopped = Ending("interrupted", _STOPPED)
                elif min(state.quiet_seconds for state in states) > patience:
                    stuck = next(rank for rank in ranks if not rank.report)
                    reason = f"no progress for {format_duration(patience)} in {stuck.phase or 'start_up'}"
                    stopped = Ending("timeout", reason, stuck.rank, stuck.phase)
        finally:
            states = self._collect("stop", folder)
        # Ranks that we stop one after another see each other go.
        return stopped, [] if stopped and failures.is_only_an_echo(states) else states

    def _start(self, trial: Trial) -> None:
        rendezvous = None
        if len(self.nodes) > 1:
            address = self._addresses[0]
            port = ray.get(self.nodes[0].free_port.remote(address), timeout=_ANSWER_SECONDS)
            rendezvous = f"tcp://{f'[{address}]' if ':' in address else address}:{port}"
        each = trial.gpus // len(self.nodes)
        starts = [
            node.start.remote(trial, range(i * each, (i + 1) * each), rendezvous) for i, node in enumerate(self.nodes)
        ]
        ray.get(starts, timeout=_ANSWER_SECONDS)

    def _collect(self, method: str, folder: Path, *arguments: object) -> list[NodeState]:
        """Calls every node, and brings the logs home: the nodes need not share a file system with us."""
        states: list[NodeState] = ray.get(
            [getattr(node, method).remote(*arguments) for node in self.nodes], timeout=_ANSWER_SECONDS
        )
        for rank in (rank for state in states for rank in state.ranks):
            with (folder / f"rank{rank.rank}.log").open("ab") as log:
                log.write(rank.new_log)
        return states
