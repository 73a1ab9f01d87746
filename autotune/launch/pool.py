"""The tuner's handle on the devices: start a trial, wait for a record."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.launch import processes
from autotune.launch.private_ray import private_environment
from autotune.spec.errors import BadInput, MachineLost
from autotune.spec.facts import Hardware
from autotune.spec.host import host_cores
from autotune.spec.record import Record
from autotune.spec.trial import Trial

_JOIN_SECONDS = 30
_REPLACEMENT_SECONDS = 300
_LONGEST_SOCKET_FOLDER = 20  # Ray adds about 70 characters, and a Unix socket's path may have 107


class Pool:
    def __init__(self, address: str | None, log: Path) -> None:
        self.slots = self.running = self._cores_per_trial = 0
        self._address = address
        self._log = log
        folder = tempfile.gettempdir()
        self._home = Path(
            tempfile.mkdtemp(prefix="at-", dir=folder if len(folder) <= _LONGEST_SOCKET_FOLDER else "/tmp")
        )
        user = processes.with_our_package(os.environ)
        environment = user | {"RAY_USAGE_STATS_ENABLED": "0"} if address else private_environment(user, self._home)
        self._driver, self._connection = processes.start_helper("autotune.launch.ray_driver", environment, log)
        self._send((self._home, address, user))

    def connect(
        self, gpus: int | None, cpu_ranks: int, check: Callable[[], None], waits_for_nodes: bool = False
    ) -> int:
        """Starts or joins Ray, and gives the number of ranks in a trial. A lost node may be waited for."""
        started, wait = time.monotonic(), _REPLACEMENT_SECONDS * bool(waits_for_nodes and self._address)

        def check_joining() -> None:
            check()
            if self._address and time.monotonic() - started > _JOIN_SECONDS + wait:
                raise BadInput(f"ray_address: no Ray cluster answers at '{self._address}'. Check it with `ray status`.")

        return int(self._ask(("connect", (gpus, cpu_ranks, wait)), check_joining))

    def reserve(self, most_slots: int, check: Callable[[], None]) -> Hardware:
        hardware: Hardware
        cores, hardware = self._ask(("reserve", (most_slots,)), check)
        self.slots, self._cores_per_trial = len(cores), max(cores)
        return hardware

    @property
    def free_cores(self) -> int:
        return max(0, host_cores() - self.running * self._cores_per_trial)

    def build(self, op: str, check: Callable[[], None]) -> bool:
        """Builds one of DeepSpeed's ops on every node. False if that fails."""
        return bool(self._ask(("build", (op,)), check))

    def start(self, number: int, trial: Trial, folder: Path, patience: float) -> None:
        self._send(("run", (number, trial, folder, patience)))
        self.running += 1

    def wait(self, seconds: float) -> Record | None:
        if not self._connection.poll(seconds):
            return None
        self.running -= 1
        record: Record = self._receive()
        return record

    def cancel(self) -> None:
        """Ends the running trials, whose records then say `interrupted`."""
        self._send(("cancel", ()))

    def close(self) -> None:
        processes.stop_helper(self._driver, self._connection)
        self._connection.close()
        shutil.rmtree(self._home, ignore_errors=True)

    def _ask(self, request: tuple[str, tuple[Any, ...]], check: Callable[[], None]) -> Any:
        self._send(request)
        while not self._connection.poll(0.05):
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
