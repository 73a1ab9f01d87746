"""The fewest GPUs, or the longest sequence, with which something in the space would fit."""

import bisect
from collections.abc import Callable

from autotune.search.scout import Estimating, leanest
from autotune.spec import fit
from autotune.spec.errors import BadInput
from autotune.spec.knobs import divisors
from autotune.spec.space import Space

MOST_GPUS = 1024
LONGEST_SEQUENCE = 1 << 20


Respace = Callable[..., Space]  # the job's space, with some of the job's keys changed


def changed_space(respace: Respace, **changes: object) -> Space | None:
    try:
        return respace(**changes)
    except BadInput:  # such as a pinned micro batch that this many ranks cannot divide
        return None


def fits_with(respace: Respace, estimating: Estimating, **changes: object) -> bool:
    if not (space := changed_space(respace, **changes)):
        return False
    # A higher stage does not always need less, so the two highest get a look.
    for stage in space.values["zero_stage"][:-3:-1]:
        estimate = estimating(space.setup, leanest(space, int(stage)))
        if not isinstance(estimate, str) and fit.share_of_limit(estimate, space.setup) <= 1:
            return True
    return False


def gpu_counts(respace: Respace, global_batch: int | None, per_node: int) -> list[int]:
    """Those that the job can run on. Up to a node, any number that divides the batch. Beyond it, whole nodes."""
    counts = divisors(global_batch) if global_batch else [1 << power for power in range(MOST_GPUS.bit_length())]
    usual = [count for count in counts if count <= MOST_GPUS and (count <= per_node or count % per_node == 0)]
    return [count for count in usual if changed_space(respace, gpus=count)]


def fewest_gpus(counts: list[int], fits: Callable[[int], bool]) -> int | None:
    first = bisect.bisect_left(counts, True, key=fits)
    return counts[first] if first < len(counts) else None


def longest_sequence(most: int, fits: Callable[[int], bool]) -> int | None:
    """To within an eighth: each doubling is tried in eight steps."""
    lengths = sorted({most} | {n for p in range(1, 18) for step in range(8, 16) if (n := step << p) < most})
    first_too_long = bisect.bisect_left(lengths, True, key=lambda length: not fits(length))
    return lengths[first_too_long - 1] if first_too_long else None
