"""The helper process that talks to Ray.

Ray reads its settings on import, takes over signals and allows one cluster per process. In a process
of its own it cannot disturb the user's, and it is still there to clean up after the tuner is killed.
Ray is imported late, so that this process listens for the tuner's end from its first moment.
"""

import contextlib
import errno
import os
import queue
import secrets
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from autotune.launch import gpus as gpu_choice
from autotune.launch import private_ray, slurm
from autotune.launch.sites import Site, site_of
from autotune.spec.errors import BadInput, MachineLost, RunFailed, is_full_disk
from autotune.spec.facts import Hardware
from autotune.spec.rates import RatesReply, RatesRequest
from autotune.spec.record import Record
from autotune.spec.survey import SurveyReply, SurveyRequest
from autotune.spec.trial import Trial
from autotune.spec.workload import Launch
from autotune.worker import processes

if TYPE_CHECKING:
    from autotune.launch.placement import Layout
    from autotune.launch.slot import Slot

_NODE_POLL_SECONDS = 1  # between two looks for a node that replaces a lost one
_JOIN_SECONDS = 600  # for an allocation's nodes, which may all load Ray from one network file system
_MAX_ERROR_CHARACTERS = 200  # for the tuner's message; the log has the rest


class Driver:
    """Answers the requests of `Pool`, which name its public methods. Each request gets one answer."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._home, self._log, self._address, self._environment, self._python = connection.recv()
        self._site = site_of(self._address, self._environment)
        # Slurm sets the variable anew on each node, so the user's choice has to travel apart.
        self._visible_gpus = "" if gpu_choice.are_hidden(self._environment) else None
        self._steps: slurm.Steps | None = None
        self._requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._layout: Layout | None = None
        self._slots: list[Slot] = []
        self._free_slots: queue.LifoQueue[Slot] = queue.LifoQueue()  # so that trials run in turn get the same devices

    def serve(self) -> NoReturn:
        """Answers requests until the tuner goes. Trials run side by side, each in a thread."""
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            name, arguments = self._requests.get()
            if name == "run":
                threading.Thread(target=self._answer, args=(self.run, arguments), daemon=True).start()
            else:  # in this thread, because Ray's processes die with the thread that started them
                self._answer(getattr(self, name), arguments)

    def choose_gpus(self, visible: str) -> None:
        """Sets the GPUs that a private Ray will find."""
        self._visible_gpus = visible
        self._environment |= gpu_choice.showing(visible.split(","))
        os.environ.update(gpu_choice.showing(visible.split(",")) | gpu_choice.for_ray(self._environment))

    def load(self) -> None:
        """Imports Ray, which can take minutes on a loaded machine."""
        if self._site is Site.ALLOCATION:  # Ray reads its settings on import
            os.environ.update(private_ray.across_nodes(secrets.token_hex()))
        import ray  # noqa: F401

    def connect(self, gpus: int | None, cpu_ranks: int, wait_seconds: float) -> int:
        """Starts or joins Ray, and gives the number of ranks in a trial."""
        if self._site is Site.CLUSTER:
            self._join_cluster()
        elif self._site is Site.ALLOCATION:
            self._span_allocation()
        else:
            private_ray.start_head(self._home)
        if not self._layout:
            self._layout = self._wait_for_layout(gpus, cpu_ranks, wait_seconds)
        return self._layout.gpus

    def reserve(self, max_slots: int, script: Launch | None) -> tuple[list[tuple[int, int]], Hardware]:
        """Takes the slots. Gives the cores and ranks that each has on the tuner's machine, and their hardware."""
        from autotune.launch.placement import reserve

        assert self._layout is not None
        self._slots, hardware = reserve(self._layout, max_slots, self._site, self._environment, self._python, script)
        for slot in self._slots:
            self._free_slots.put(slot)
        threads = self._layout.threads
        return [(slot.cores_here, slot.cores_here // threads) for slot in self._slots], hardware

    def built_ops(self, ops: list[str]) -> list[str]:
        """Names those of the ops that are built on every node."""
        import ray

        by_node = ray.get([node.built_ops.remote(ops) for slot in self._slots for node in slot.nodes])
        return [op for op in ops if all(op in built for built in by_node)]

    def start_builds(self, ops: list[str]) -> None:
        """Starts to build these ops side by side in every slot."""
        for slot in self._slots:
            slot.start_builds(ops)

    def is_building(self) -> bool:
        """Tells whether a build still runs on any node."""
        import ray

        return any(ray.get([node.is_building.remote() for slot in self._slots for node in slot.nodes]))

    def build(self, op: str) -> str | None:
        """Builds an op in every slot, and says why that failed if it did."""
        problems = [slot.build(op, self._cancelled) for slot in self._slots]
        return next(filter(None, problems), None)

    def describe_ops(self, hardware: Hardware) -> dict[str, str]:
        """Says of each op whether it is built on the first node, or can be."""
        import ray

        states: dict[str, str] = ray.get(self._slots[0].nodes[0].describe_ops.remote(hardware))
        return states

    def survey(self, request: SurveyRequest, folder: Path, patience: float) -> SurveyReply:
        """Runs a survey in a free slot."""
        with self._free_slot() as slot:
            return slot.survey(request, folder, patience, self._cancelled)

    def measure(self, request: RatesRequest, folder: Path, patience: float) -> RatesReply:
        """Measures the rates of a free slot's devices."""
        with self._free_slot() as slot:
            return slot.measure(request, folder, patience, self._cancelled)

    def run(self, number: int, trial: Trial, folder: Path, patience: float) -> Record:
        """Runs a trial in a free slot."""
        with self._free_slot() as slot:
            return slot.run(number, trial, folder, patience, self._cancelled)

    def _join_cluster(self) -> None:
        import ray

        try:
            with private_ray.outside_the_working_folder(self._home):
                ray.init(address=self._address, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise BadInput(f"ray_address: no Ray cluster answers at '{self._address}' ({error}).") from None

    def _span_allocation(self) -> None:
        import ray

        steps = self._steps = slurm.Steps(self._environment)
        address = steps.head_address(_JOIN_SECONDS)
        if not address:
            raise RunFailed(
                f"srun could not start {sys.executable} on every node (see {self._log}). It must be at "
                "that path on each. A run that srun starts keeps to one node."
            )
        private_ray.start_head(self._home, address)
        head = ray.get_runtime_context().gcs_address
        steps.invite(slurm.Invitation(head, os.environ["RAY_AUTH_TOKEN"], self._visible_gpus))
        until = time.monotonic() + _JOIN_SECONDS
        while len([node for node in ray.nodes() if node["Alive"]]) <= steps.nodes:  # the head is one of them
            if steps.any_has_ended:
                raise MachineLost(f"Ray did not start on one of the allocation's nodes (see {self._log}).")
            if time.monotonic() > until:
                raise RunFailed(f"Not all of the allocation's nodes could reach this machine at {head}.")
            time.sleep(_NODE_POLL_SECONDS)

    def _wait_for_layout(self, gpus: int | None, cpu_ranks: int, wait_seconds: float) -> "Layout":
        import ray

        from autotune.launch.placement import plan_layout

        until = time.monotonic() + wait_seconds
        while True:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            try:
                return plan_layout(nodes, gpus, cpu_ranks, self._site)
            except BadInput as error:
                if not wait_seconds:
                    raise
                if time.monotonic() >= until:
                    raise RunFailed(f"A node was lost, and none took its place: {error}") from None
            time.sleep(_NODE_POLL_SECONDS)

    @contextlib.contextmanager
    def _free_slot(self) -> Iterator["Slot"]:
        slot = self._free_slots.get()
        try:
            yield slot
        finally:
            self._free_slots.put(slot)

    def _answer(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            answer = method(*arguments)
        except Exception as error:
            answer = _for_the_tuner(error, self._log)
            with contextlib.suppress(OSError):  # the log's disk may be full
                traceback.print_exc()
                if isinstance(answer, MachineLost):
                    private_ray.print_last_words(self._home)
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(answer)

    def _listen(self) -> NoReturn:
        try:
            while True:
                name, arguments = self._connection.recv()
                if name == "cancel":
                    self._cancelled.set()
                else:
                    self._cancelled.clear()
                    self._requests.put((name, arguments))
        finally:
            self._leave()

    def _leave(self) -> NoReturn:
        # A joined cluster frees our actors and devices when it sees this process go.
        if self._steps:
            self._steps.close()
        processes.kill_all_descendants()
        shutil.rmtree(self._home, ignore_errors=True)
        os._exit(0)


def _for_the_tuner(error: Exception, log: Path) -> Exception:
    """Turns any error into one of a class that the tuner knows, and can act on."""
    import ray

    is_remote = isinstance(error, ray.exceptions.RayTaskError)
    cause: Exception = getattr(error, "cause", error) if is_remote else error
    if is_full_disk(cause):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), getattr(cause, "filename", None))
    if isinstance(cause, BadInput | RunFailed):
        return cause
    if isinstance(cause, ray.exceptions.RayError):
        return MachineLost(f"Ray lost a node or a process ({type(cause).__name__}: see {log}).")
    if not is_remote and _came_through_ray(error):  # when a node dies as it starts, Ray raises plain exceptions
        return MachineLost(f"Ray failed ({_in_brief(cause)}: see {log}).")
    return RunFailed(f"{_in_brief(cause)}. See {log}.")


def _came_through_ray(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(str(frame.f_globals.get("__name__")).startswith("ray.") for frame in frames)


def _in_brief(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    last_line = lines[-1] if lines else ""
    return f"{type(error).__name__}: {last_line[:_MAX_ERROR_CHARACTERS]}".rstrip(".")


if __name__ == "__main__":
    processes.adopt_orphans()
    Driver(processes.helper_connection()).serve()
