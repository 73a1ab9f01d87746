"""The helper that talks to Ray.

Ray reads its settings on import, takes over signals and allows one cluster per process. In a process
of its own it cannot disturb the user's, and it is still there to clean up after the tuner is killed.
"""

import contextlib
import errno
import os
import queue
import shutil
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from autotune.launch import processes
from autotune.launch.private_ray import private_options
from autotune.spec.errors import BadInput, MachineLost, RunFailed, is_full_disk
from autotune.spec.trial import Trial


class Driver:
    """Its public methods are the requests of `Pool`. Each runs in a thread, and sends one answer."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._home, self._address, self._environment = connection.recv()
        self._free: queue.LifoQueue[Any] = queue.LifoQueue()  # so that trials run in turn get the same devices
        self._cancelled = threading.Event()
        self._layout: Any = None
        self._slots: list[Any] = []
        self._requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            name, arguments = self._requests.get()
            if name == "run":
                threading.Thread(target=self._answer, args=(self.run, arguments), daemon=True).start()
            else:  # Ray's processes die with the thread that started them
                self._answer(getattr(self, name), arguments)

    def connect(self, gpus: int | None, cpu_ranks: int, wait: float) -> int:
        import ray

        from autotune.launch.placement import plan_layout

        options = {"address": self._address} if self._address else private_options(self._home)
        try:
            ray.init(**options, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            if not self._address:
                raise
            raise BadInput(f"ray_address: no Ray cluster answers at '{self._address}' ({error}).") from None
        until = time.monotonic() + wait
        while not self._layout:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            try:
                self._layout = plan_layout(nodes, gpus, cpu_ranks, is_private=not self._address)
            except BadInput as error:
                if time.monotonic() >= until:
                    raise (RunFailed(f"A node was lost, and none took its place: {error}") if wait else error) from None
                time.sleep(1)
        return int(self._layout.gpus)

    def reserve(self, most: int) -> tuple[list[int], Any]:
        from autotune.launch.placement import reserve

        slots, hardware = reserve(self._layout, most, self._environment, is_private=not self._address)
        self._slots = slots
        for slot in slots:
            self._free.put(slot)
        return [slot.cores_here for slot in slots], hardware

    def build(self, op: str) -> bool:
        return not any(slot.build(op, self._cancelled) for slot in self._slots)

    def run(self, number: int, trial: Trial, folder: Path, patience: float) -> Any:
        slot = self._free.get()
        try:
            return slot.run(number, trial, folder, patience, self._cancelled)
        finally:
            self._free.put(slot)

    def _answer(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            answer = method(*arguments)
        except Exception as error:
            with contextlib.suppress(OSError):  # the log's disk may be full
                traceback.print_exc()
            answer = _for_the_tuner(error)
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(answer)

    def _listen(self) -> NoReturn:
        try:
            while True:
                request = self._connection.recv()
                if request[0] == "cancel":
                    self._cancelled.set()
                else:
                    self._cancelled.clear()
                    self._requests.put(request)
        finally:
            self._leave()

    def _leave(self) -> NoReturn:
        # A joined cluster frees our actors and devices when it sees this process go.
        while killed := processes.kill_descendants():
            psutil.wait_procs(killed, timeout=1)
        shutil.rmtree(self._home, ignore_errors=True)
        os._exit(0)


def _for_the_tuner(error: Exception) -> Exception:
    """An error of a class that the tuner knows, and can act on."""
    import ray

    is_remote = isinstance(error, ray.exceptions.RayTaskError)
    cause: Any = getattr(error, "cause", error) if is_remote else error
    if is_full_disk(cause):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), getattr(cause, "filename", None))
    if isinstance(cause, BadInput | RunFailed):
        return cause
    text = f"{type(cause).__name__}: {(str(cause).strip().splitlines() or [''])[-1][:200]}"
    if isinstance(cause, ray.exceptions.RayError):
        return MachineLost(f"Ray lost a node or a process ({type(cause).__name__}: see logs/ray.log).")
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    # When a node dies as it starts, Ray raises plain exceptions.
    if not is_remote and any(module.startswith("ray.") for module in modules):
        return MachineLost(f"Ray failed ({text.rstrip('.')}: see logs/ray.log).")
    return RunFailed(f"{text.rstrip('.')}. See logs/ray.log.")


if __name__ == "__main__":
    processes.adopt_orphans()
    Driver(processes.helper_connection()).serve()
