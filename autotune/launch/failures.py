"""Names what ended a trial, from the first real error among its ranks.

A rank gives a kind to the errors that we raise. The fragments here are from other libraries' messages.
"""

import math
import signal
from dataclasses import dataclass

from autotune.launch.node_state import NodeState, RankState, ranks_of
from autotune.launch.workers import describe_exit
from autotune.spec.record import Failure, FailureKind, Status
from autotune.spec.units import format_size

_DEVICE_MEMORY = (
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
_MACHINE = ("EADDRINUSE", "ddress already in use", "busy or unavailable", "No space left on device")
# What the other ranks say when one of them has died.
_ECHOES = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "remote process exited",
    "ncclRemoteError",
)
_MAX_REASON_CHARACTERS = 400  # a reason is shown on one line, and the log has the rest
# If the host runs out while the ranks hold less than this share of their limit, most of it went to something else.
_MIN_SHARE_TO_BLAME_THE_RANKS = 0.5


@dataclass(frozen=True)
class TrialEnd:
    """Says how a trial's ranks ended, and which of them is to blame if any is."""

    status: Status
    reason: str | None = None
    rank: int | None = None
    phase: str | None = None
    failed_at: float | None = None  # Unix time


class MachineError(Exception):
    """The trial failed through no fault of its config. It is tried again, and the run fails if that never helps."""

    max_attempts = 3
    pause_seconds = 2.0  # by which the pause grows with each attempt, so that a busy GPU or port can come free


class SuspectedMachineError(MachineError):
    """Something outside may be to blame, so it counts against the config only if it happens in every attempt."""

    def __init__(self, end: TrialEnd) -> None:
        super().__init__(end.reason)
        self.end = end


class KilledFromOutside(SuspectedMachineError):
    """A signal from outside killed a rank, which is almost never the config's doing and needs no waiting out."""

    max_attempts = 8
    pause_seconds = 0.0


def classify(failure: Failure) -> Status:
    """Gives the status of a trial that this failure ended, or raises `MachineError`."""
    if _is_host_oom(failure):
        return "host_oom"
    if _is_device_oom(failure):
        return "oom"
    if failure.kind is FailureKind.DEVICE_BUSY or _says_any(failure, _MACHINE):
        raise MachineError(_first_words(failure.message))
    if failure.kind is FailureKind.KNOB_IGNORED:
        return "invalid"
    return "failed"


def find_failure(nodes: list[NodeState], host_limit: int | None) -> TrialEnd | None:
    """Says what went wrong on the nodes, or raises `MachineError`. None means that nothing did."""
    for node in nodes:
        if node.kernel_has_killed and _lost_a_process(node):
            return _killed_by_the_kernel(node)
    if any(node.lost_its_workers for node in nodes):
        raise MachineError("the process that starts the ranks died")
    for node in nodes:
        host_failure = _find_host_failure(node, host_limit)
        if host_failure:
            return host_failure
    failed = [rank for rank in ranks_of(nodes) if rank.has_failed]
    if not failed:
        return None
    return _failure_of(min(failed, key=_order_of_blame))


def explain_a_hang(nodes: list[NodeState], timeout: TrialEnd) -> TrialEnd:
    """Blames the host's memory for a hang if the kernel has killed something, which a rank may be waiting for."""
    for node in nodes:
        if node.kernel_has_killed:
            return _killed_by_the_kernel(node)
    return timeout


def is_only_an_echo(nodes: list[NodeState]) -> bool:
    """Tells whether there are errors, and all of them only say that some other rank has gone."""
    failed = [rank for rank in ranks_of(nodes) if rank.has_failed]
    return bool(failed) and all(_is_an_echo(rank) for rank in failed)


def _says_any(failure: Failure, fragments: tuple[str, ...]) -> bool:
    return any(fragment in failure.message for fragment in fragments)


def _is_host_oom(failure: Failure) -> bool:
    if _says_any(failure, _HOST_MEMORY) or failure.message.startswith(MemoryError.__name__):
        return True
    return "pin_memory" in failure.traceback and _says_any(failure, _HOST_MEMORY_IF_PINNING)


def _is_device_oom(failure: Failure) -> bool:
    if failure.kind is FailureKind.OUT_OF_MEMORY or _says_any(failure, _DEVICE_MEMORY):
        return True
    return failure.device_nearly_full and _says_any(failure, _DEVICE_MEMORY_IF_FULL)


def _lost_a_process(node: NodeState) -> bool:
    """What the kernel killed may also have been someone else's process. A rank's own error may tell of its child's."""
    if node.lost_its_workers:
        return True
    failed = [rank for rank in node.ranks if rank.has_failed]
    return any(not rank.failure or not _is_device_oom(rank.failure) for rank in failed)


def _killed_by_the_kernel(node: NodeState) -> TrialEnd:
    rank = min((rank for rank in node.ranks if rank.has_failed), key=_order_of_blame, default=node.ranks[0])
    held = format_size(node.host_peak_bytes)
    reason = f"the kernel killed a process for lack of host memory, after the ranks had held {held}"
    return TrialEnd("host_oom", reason, rank.rank, rank.phase)


def _find_host_failure(node: NodeState, host_limit: int | None) -> TrialEnd | None:
    held = node.host_peak_bytes
    first = node.ranks[0]
    if host_limit and held > host_limit:
        reason = f"the ranks held {format_size(held)} of host memory, over the limit of {format_size(host_limit)}"
        return TrialEnd("host_oom", reason, first.rank, first.phase)
    if not node.host_ran_out:
        return None
    reason = f"the machine ran out of host memory while the ranks held {format_size(held)}"
    end = TrialEnd("host_oom", reason, first.rank, first.phase)
    if host_limit and held < _MIN_SHARE_TO_BLAME_THE_RANKS * host_limit:
        raise SuspectedMachineError(end)
    return end


def _failure_of(rank: RankState) -> TrialEnd:
    failure = rank.failure
    if failure:
        return TrialEnd(classify(failure), _first_words(failure.message), rank.rank, failure.phase, failure.at)
    end = TrialEnd("failed", f"rank {rank.rank} {describe_exit(rank.exit_code)}", rank.rank, rank.phase)
    if rank.exit_code in (-signal.SIGKILL, -signal.SIGTERM):
        raise KilledFromOutside(end)
    return end


def _is_an_echo(rank: RankState) -> bool:
    return rank.failure is not None and _says_any(rank.failure, _ECHOES)


def _order_of_blame(rank: RankState) -> tuple[bool, float]:
    """Puts echoes last, and the other failures in the order of their time."""
    if rank.failure:
        failed_at = rank.failure.at
    elif rank.exit_code == -signal.SIGABRT:  # NCCL's watchdog aborts the ranks that are left waiting
        failed_at = math.inf
    else:  # a rank that died without a word is the likeliest cause
        failed_at = 0.0
    return _is_an_echo(rank), failed_at


def _first_words(message: str) -> str:
    text = " ".join(message.split())
    return text if len(text) <= _MAX_REASON_CHARACTERS else text[:_MAX_REASON_CHARACTERS] + "..."
