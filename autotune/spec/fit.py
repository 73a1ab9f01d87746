"""Whether an estimate fits, before anything has been measured. docs/dry-runs.md gives the basis of the allowances."""

from autotune.spec.estimate import Estimate
from autotune.spec.setup import Setup
from autotune.spec.units import GIB

CONTEXT_BYTES = int(0.6 * GIB)
NCCL_BYTES = int(1.5 * GIB)
FRAGMENTATION = 0.05  # of the allocated peak
TIGHT_SHARE = 0.9  # of the limit


def outside_allocator(setup: Setup) -> int:
    return 0 if setup.on_cpu else CONTEXT_BYTES + NCCL_BYTES * (setup.gpus > 1)


def room_for_tensors(setup: Setup) -> int | None:
    return setup.memory_bytes and max(1, setup.memory_bytes - outside_allocator(setup))


def allowance(estimate: Estimate, setup: Setup) -> int:
    """What a device needs beyond the tensors."""
    return 0 if setup.on_cpu else outside_allocator(setup) + int(FRAGMENTATION * estimate.peak_bytes)


def host_load(estimate: Estimate, setup: Setup) -> float:
    return estimate.host_peak_bytes / setup.host_memory_bytes if setup.host_memory_bytes else 0.0


def share_of_limit(estimate: Estimate, setup: Setup) -> float:
    """The share of the tighter limit that is taken. It fits up to 1."""
    device = (estimate.peak_bytes + allowance(estimate, setup)) / setup.memory_bytes if setup.memory_bytes else 0.0
    return max(device, host_load(estimate, setup))


def is_tight(estimate: Estimate, setup: Setup) -> bool:
    """Close enough to a limit, on either side, that only a trial can tell."""
    return TIGHT_SHARE < share_of_limit(estimate, setup) <= 1 + FRAGMENTATION
