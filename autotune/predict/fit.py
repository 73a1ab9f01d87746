"""Whether an estimate fits, before anything has been measured. docs/dry-runs.md gives the basis of the allowances."""

from autotune.spec.estimate import Estimate
from autotune.spec.setup import Setup
from autotune.spec.units import GIB

# These two are published measurements.
CONTEXT_BYTES = int(0.6 * GIB)  # CUDA's context, with its kernels
NCCL_BYTES = int(1.5 * GIB)
_USUAL_FRAGMENTATION = 0.05  # of the allocated peak, for an estimate without the allocator's model
TIGHT_SHARE = 0.9  # of the limit; above it, an error in the allowances could decide the fit
_CLOSE_SHARE = 1.05  # the same, on the other side
_NOTICEABLE_RETRIES = 0.005  # of a step's time


def outside_allocator(setup: Setup) -> int:
    """Gives the bytes of a GPU that a rank takes outside torch's allocator."""
    if setup.on_cpu:
        return 0
    if setup.dims.ranks == 1:
        return CONTEXT_BYTES
    return CONTEXT_BYTES + NCCL_BYTES


def room_for_tensors(setup: Setup) -> int | None:
    """Gives what the limit leaves to the allocator, or None without a limit."""
    if not setup.memory_bytes:
        return None
    return max(1, setup.memory_bytes - outside_allocator(setup))


def least_memory(estimate: Estimate, setup: Setup) -> int:
    """Gives the smallest limit under which a candidate should run."""
    if estimate.least_memory_bytes is not None:
        return estimate.least_memory_bytes
    lost = 0 if setup.on_cpu else int(_USUAL_FRAGMENTATION * estimate.peak_bytes)
    return estimate.peak_bytes + lost + outside_allocator(setup)


def allowance(estimate: Estimate, setup: Setup) -> int:
    """Gives the bytes that a device needs beyond the tensors."""
    return least_memory(estimate, setup) - estimate.peak_bytes


def fragmentation(estimate: Estimate, setup: Setup) -> int:
    """Gives the bytes that the allocator loses between the tensors, under the smallest limit."""
    return allowance(estimate, setup) - outside_allocator(setup)


def host_load(estimate: Estimate, setup: Setup) -> float:
    """Gives the share of the host's limit that is taken, which is 0 without a limit."""
    if not setup.host_memory_bytes:
        return 0.0
    return estimate.host_peak_bytes / setup.host_memory_bytes


def _device_load(estimate: Estimate, setup: Setup) -> float:
    if not setup.memory_bytes:
        return 0.0
    return least_memory(estimate, setup) / setup.memory_bytes


def share_of_limit(estimate: Estimate, setup: Setup) -> float:
    """Gives the share of the tighter limit that is taken. It fits up to 1."""
    return max(_device_load(estimate, setup), host_load(estimate, setup))


def only_the_host_is_full(estimate: Estimate, setup: Setup) -> bool:
    """Tells whether an estimate fits the device, and not the host."""
    return _device_load(estimate, setup) <= 1 < host_load(estimate, setup)


def only_the_save_is_too_large(estimate: Estimate, setup: Setup) -> bool:
    """Tells whether training fits both the device and the host, and saving a checkpoint does not."""
    return share_of_limit(estimate.without_save(), setup) <= 1 < share_of_limit(estimate, setup)


def is_tight(estimate: Estimate, setup: Setup) -> bool:
    """Tells whether an estimate is so close to a limit, on either side, that only a trial can tell."""
    return TIGHT_SHARE < share_of_limit(estimate, setup) <= _CLOSE_SHARE


def is_slowed_by_retries(estimate: Estimate) -> bool:
    """Tells whether the allocator's retries should take a share of the step that anyone would notice."""
    return estimate.predicted_seconds.get("allocator_retries", 0) > _NOTICEABLE_RETRIES * estimate.step_seconds
