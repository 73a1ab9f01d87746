"""Names what ended a trial, from the first real error among its ranks."""

import signal
from dataclasses import dataclass

from autotune.launch.node import NodeState, RankState
from autotune.launch.workers import describe_exit
from autotune.spec.record import Failure, Status
from autotune.spec.units import format_size

_DEVICE_MEMORY = (
    "CPU rank out of memory",
    "CUDA out of memory",
    "HIP out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "Cuda failure 2 'out of memory'",
    "Cuda failure 'out of memory'",
    "Failed to CUDA calloc",
)
_DEVICE_MEMORY_IF_FULL = ("CUBLAS_STATUS_NOT_INITIALIZED", "Unable to find a valid cuDNN algorithm")
_HOST_MEMORY = ("DefaultCPUAllocator: can't allocate memory", "std::bad_alloc", "Cannot allocate memory")
_HOST_MEMORY_IF_PINNING = ("CUDA error: out of memory", "invalid argument")
_MACHINE = ("DeviceBusy", "EADDRINUSE", "ddress already in use", "busy or unavailable", "No space left on device")
# What the other ranks say when one of them has died.
_ECHOES = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "remote process exited",
    "ncclRemoteError",
)
_MOST_REASON_CHARACTERS = 400


class MachineFault(Exception):
    """The trial failed through no fault of its config."""

    attempts = 3
    retry_seconds: float = 2.0


@dataclass(frozen=True)
class Ending:
    status: Status
    reason: str | None = None
    rank: int | None = None
    phase: str | None = None
    at: float | None = None


def classify(failure: Failure) -> Status:
    def says(fragments: tuple[str, ...]) -> bool:
        return any(fragment in failure.message for fragment in fragments)

    is_pinning = "pin_memory" in failure.traceback
    if (
        says(_HOST_MEMORY)
        or failure.message.startswith("MemoryError")
        or (is_pinning and says(_HOST_MEMORY_IF_PINNING))
    ):
        return "host_oom"
    if says(_DEVICE_MEMORY) or (failure.device_nearly_full and says(_DEVICE_MEMORY_IF_FULL)):
        return "oom"
    if says(_MACHINE):
        raise MachineFault(_first_words(failure.message))
    return "invalid" if failure.message.startswith("KnobIgnored") else "failed"


def name_ending(nodes: list[NodeState], host_limit: int | None) -> Ending | None:
    """None if nothing went wrong."""
    if any(node.lost_its_workers for node in nodes):
        raise MachineFault("the process that starts the ranks died")
    for node in nodes:
        held = host_peak(node)
        if host_limit and held > host_limit:
            reason = f"the ranks held {format_size(held)} of host memory, over the limit of {format_size(host_limit)}"
            return Ending("host_oom", reason, node.ranks[0].rank, node.ranks[0].phase)
        if node.host_ran_out:
            reason = f"the machine ran out of host memory while the ranks held {format_size(held)}"
            ending = Ending("host_oom", reason, node.ranks[0].rank, node.ranks[0].phase)
            if host_limit and held < host_limit / 2:  # most of it went to something else, such as another trial
                raise Doubtful(ending)
            return ending
    failed = [rank for node in nodes for rank in node.ranks if rank.has_failed]
    if not failed:
        return None
    first = min(failed, key=_order_of_blame)
    if first.report and (failure := first.report.failure):
        return Ending(classify(failure), _first_words(failure.message), first.rank, failure.phase, failure.at)
    reason = f"rank {first.rank} {describe_exit(first.exit_code)}"
    if first.exit_code in (-signal.SIGKILL, -signal.SIGTERM):
        raise Killed(Ending("failed", reason, first.rank, first.phase))
    return Ending("failed", reason, first.rank, first.phase)


class Doubtful(MachineFault):
    """Something outside may be to blame, so it counts against the config only if it happens every time."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.reason)
        self.ending = ending


class Killed(Doubtful):
    """By a signal from outside, which is almost never the config's doing."""

    attempts = 8
    retry_seconds = 0


def host_peak(node: NodeState) -> int:
    return max(node.host_bytes, sum(rank.report.host_peak_bytes for rank in node.ranks if rank.report))


def is_only_an_echo(nodes: list[NodeState]) -> bool:
    """True while the errors seen so far only say that some other rank has gone."""
    failed = [rank for node in nodes for rank in node.ranks if rank.has_failed]
    return bool(failed) and all(_order_of_blame(rank)[0] for rank in failed)


def _order_of_blame(rank: RankState) -> tuple[bool, float]:
    failure = rank.report.failure if rank.report else None
    if failure is None:
        # NCCL's watchdog aborts the ranks that are left waiting.
        return False, float("inf") if rank.exit_code == -signal.SIGABRT else 0.0
    return any(fragment in failure.message for fragment in _ECHOES), failure.at


def _first_words(message: str) -> str:
    text = " ".join(message.split())
    return text if len(text) <= _MOST_REASON_CHARACTERS else text[:_MOST_REASON_CHARACTERS] + "..."
