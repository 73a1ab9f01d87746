"""The tuner's handle on the devices: start a trial, wait for a record."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.launch import gpus as gpu_choice
from autotune.launch.cores import cores_held
from autotune.launch.private_ray import make_home, private_environment
from autotune.launch.sites import note_on_slurm
from autotune.spec.errors import BadInput, MachineLost
from autotune.spec.facts import Hardware
from autotune.spec.rates import RatesReply, RatesRequest
from autotune.spec.record import Record
from autotune.spec.survey import SurveyReply, SurveyRequest
from autotune.spec.trial import Trial
from autotune.spec.workload import Launch
from autotune.worker import processes
from autotune.worker.host import host_cores

_JOIN_SECONDS = 30  # Ray itself would go on trying a wrong address for minutes
_REPLACEMENT_SECONDS = 300  # for a cluster to bring up a node in the place of a lost one
_CHECK_SECONDS = 0.05  # between two calls of `check`, so that Ctrl-C is felt at once


class Pool:
    """The slots in which trials run. It passes each request to a `Driver`, which talks to Ray in another process.

    A method that takes `check` calls it while it waits, and `check` may raise to give up.
    """

    def __init__(self, address: str | None, log: Path, python: str | None = None) -> None:
        """With the `address` of a Ray cluster it joins that one. Without, it starts a private Ray.

        Ranks run in the interpreter `python`, or else in the one that Ray runs in.
        """
        self.slots = 0
        self.running = 0
        self._cores_per_trial = 0
        self._ranks_here = 0  # of one trial, on the tuner's machine
        self._held_cores: dict[int, int] = {}  # by the number of each running trial
        self._address = address
        self._log = log
        self.note = note_on_slurm(address, os.environ)  # for the user
        self._home = make_home()
        environment = processes.with_our_package(os.environ)
        if address:
            environment |= gpu_choice.for_ray(environment) | {"RAY_USAGE_STATS_ENABLED": "0"}
        else:
            environment = private_environment(environment, self._home)
        self._driver, self._connection = processes.start_helper("autotune.launch.ray_driver", environment, log)
        with contextlib.suppress(MachineLost):  # which the first request then meets, when there is a pool to close
            self._send((self._home, log, address, dict(os.environ), python))

    def connect(
        self, gpus: int | None, cpu_ranks: int, check: Callable[[], None], waits_for_nodes: bool = False
    ) -> int:
        """Starts or joins Ray, and gives the number of ranks in a trial. A lost node may be waited for."""
        self._ask("load", (), check)
        started = time.monotonic()
        wait_seconds = _REPLACEMENT_SECONDS if waits_for_nodes and self._address else 0

        def check_joining() -> None:
            check()
            if self._address and time.monotonic() - started > _JOIN_SECONDS + wait_seconds:
                raise BadInput(f"ray_address: no Ray cluster answers at '{self._address}'. Check it with `ray status`.")

        return int(self._ask("connect", (gpus, cpu_ranks, wait_seconds), check_joining))

    def choose_gpus(self, visible: str) -> None:
        """Gives a private Ray another CUDA_VISIBLE_DEVICES than the tuner's. It must come before `connect`."""
        self._ask("choose_gpus", (visible,), lambda: None)

    def reserve(self, max_slots: int, check: Callable[[], None], script: Launch | None = None) -> Hardware:
        """Takes devices for up to `max_slots` trials side by side, and describes the weakest of them.

        Meanwhile the nodes import what their ranks will need: for the `script`, or else for our own loop.
        """
        hardware: Hardware
        shares_of_slots, hardware = self._ask("reserve", (max_slots, script), check)
        self.slots = len(shares_of_slots)
        self._cores_per_trial, self._ranks_here = max(shares_of_slots)
        return hardware

    @property
    def free_cores(self) -> int:
        """The cores of the tuner's machine that no running trial holds."""
        return max(0, host_cores() - sum(self._held_cores.copy().values()))  # dry runs' threads ask too

    def cores_for(self, trial: Trial) -> int:
        """Counts the cores of the tuner's machine that a trial holds while it runs."""
        return cores_held(trial, self._cores_per_trial, self._ranks_here)

    def built_ops(self, ops: list[str], check: Callable[[], None]) -> list[str]:
        """Names those of DeepSpeed's ops that every node has built already."""
        built: list[str] = self._ask("built_ops", (ops,), check)
        return built

    def start_builds(self, ops: list[str], check: Callable[[], None]) -> None:
        """Starts to build these ops side by side. Ask `why_not_built` about each before any trial starts."""
        self._ask("start_builds", (ops,), check)

    def is_building(self, check: Callable[[], None]) -> bool:
        """Tells whether a build still runs on any node."""
        return bool(self._ask("is_building", (), check))

    def why_not_built(self, op: str, check: Callable[[], None]) -> str | None:
        """Builds one of DeepSpeed's ops on every node, and says why that failed if it did."""
        problem: str | None = self._ask("build", (op,), check)
        return problem

    def describe_ops(self, hardware: Hardware, check: Callable[[], None]) -> dict[str, str]:
        """Says of each of DeepSpeed's ops whether it is built where trials run, or can be."""
        states: dict[str, str] = self._ask("describe_ops", (hardware,), check)
        return states

    def survey(self, request: SurveyRequest, folder: Path, patience: float, check: Callable[[], None]) -> SurveyReply:
        """Runs a survey for at most `patience` seconds, while no trial runs. The ranks' logs go to `folder`."""
        reply: SurveyReply = self._ask("survey", (request, folder, patience), check)
        return reply

    def measure(self, request: RatesRequest, folder: Path, patience: float, check: Callable[[], None]) -> RatesReply:
        """Measures one slot's devices while no trial runs, and gives up after `patience` seconds without progress."""
        reply: RatesReply = self._ask("measure", (request, folder, patience), check)
        return reply

    def start(self, number: int, trial: Trial, folder: Path, patience: float) -> None:
        """Starts a trial, whose ranks may stay in one phase for `patience` seconds. Their logs go to `folder`."""
        self._send(("run", (number, trial, folder, patience)))
        self.running += 1
        self._held_cores[number] = self.cores_for(trial)

    def wait(self, seconds: float) -> Record | None:
        """Gives the record of the next trial to end, or None if none ends within `seconds`."""
        if not self._connection.poll(seconds):
            return None
        self.running -= 1
        if not self.running:  # an error may come in the place of the record
            self._held_cores.clear()
        record: Record = self._receive()
        self._held_cores.pop(record.number, None)
        return record

    def cancel(self) -> None:
        """Ends the running trials, whose records then say `interrupted`."""
        self._send(("cancel", ()))

    def close(self) -> None:
        """Gives the devices back, and ends every process that was started for them."""
        processes.stop_helper(self._driver, self._connection)
        self._connection.close()
        shutil.rmtree(self._home, ignore_errors=True)

    def _ask(self, method: str, arguments: tuple[Any, ...], check: Callable[[], None]) -> Any:
        self._send((method, arguments))
        while not self._connection.poll(_CHECK_SECONDS):
            check()
        return self._receive()

    def _send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._lost() from None

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _lost(self) -> MachineLost:
        return MachineLost(f"Ray stopped unexpectedly (see {self._log}).")
