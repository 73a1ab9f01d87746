"""The fewest GPUs, or the longest sequence, with which something in the space would fit."""

import bisect
from collections.abc import Callable

from autotune.knobs.space import Space
from autotune.search.expandable import with_expandable_segments
from autotune.search.screening import Estimating
from autotune.search.starting_points import leanest_that_fits
from autotune.spec.data import Candidate
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.images import Images
from autotune.spec.setup import Setup
from autotune.spec.units import divisors

MAX_GPUS = 1024
_SHORTEST_SEQUENCE = 16
_STEPS_IN_A_DOUBLING = 8  # so the longest sequence is found to within an eighth

Respace = Callable[..., Space]  # gives the job's space, with some of the job's keys changed


def changed_space(respace: Respace, **changes: object) -> Space | None:
    """Gives the space of the changed job, or None if that job cannot run."""
    try:
        return respace(**changes)
    except BadInput:  # such as a pinned micro batch that this many ranks cannot divide
        return None


def for_advice(respace: Respace, setup: Setup) -> Respace:
    """Gives a `respace` that refuses the changed jobs which are no advice for the job of `setup`."""

    def checked(**changes: object) -> Space:
        try:
            space = respace(**changes)
        except RunFailed as error:  # such as LoRA without PEFT, which must not cost the answer. A stop passes
            raise BadInput(str(error)) from error
        leaves_out_more = not set(space.setup.modelled.left_out) <= set(setup.modelled.left_out)
        if leaves_out_more or space.setup.facts.images != setup.facts.images:
            raise BadInput("The changed job would save memory only because less of it is modelled.")
        return space

    return checked


def fits_with(respace: Respace, estimating: Estimating, **changes: object) -> bool:
    """Tells whether the leanest candidate of the changed job should fit."""
    space = changed_space(respace, **changes)
    return bool(space and leanest_fit(space, estimating))


def leanest_fit(space: Space, estimating: Estimating) -> Estimate | None:
    """Gives the estimate of a space's leanest candidate, if that should fit."""

    def look(candidate: Candidate) -> Estimate | NoEstimate:
        estimate = estimating(space.setup, candidate)
        again = with_expandable_segments(space, estimate) if isinstance(estimate, Estimate) else None
        return estimating(space.setup, again) if again else estimate

    return leanest_that_fits(space, look)


def gpu_counts(respace: Respace, global_batch: int | None, per_node: int) -> list[int]:
    """Gives the counts that the job can run on: up to a node any that divides the batch, and beyond it whole nodes.

    Where its space lets several ranks work on one sample, it can also have more ranks than that.
    """
    powers_of_two = [2**power for power in range(MAX_GPUS.bit_length())]
    dividing = divisors(global_batch) if global_batch else powers_of_two
    counts = []
    for count in sorted({replicas * size for replicas in dividing for size in powers_of_two}):
        is_usual = count <= MAX_GPUS and (count <= per_node or count % per_node == 0)
        space = changed_space(respace, gpus=count) if is_usual else None
        if space and (count in dividing or space.can_run):
            counts.append(count)
    return counts


def fewest_gpus(counts: list[int], fits: Callable[[int], bool]) -> int | None:
    """Gives the first of the ascending `counts` that fits, by bisection."""
    first = bisect.bisect_left(counts, True, key=fits)
    return counts[first] if first < len(counts) else None


def longest_sequence(max_length: int, fits: Callable[[int], bool], images: Images | None = None) -> int | None:
    """Gives the longest round length up to `max_length` that fits and can hold the `images`, by bisection."""
    lengths: list[int] = []
    doubling = _SHORTEST_SEQUENCE
    while doubling < max_length:
        lengths += range(doubling, min(2 * doubling, max_length), doubling // _STEPS_IN_A_DOUBLING)
        doubling *= 2
    lengths.append(max_length)
    if images and images.shortest_sequence > lengths[0]:  # a shorter one is refused, which would pass for too long
        shortest = min(images.shortest_sequence, max_length)
        lengths = [shortest, *(length for length in lengths if length > shortest)]
    first_too_long = bisect.bisect_left(lengths, True, key=lambda length: not fits(length))
    return lengths[first_too_long - 1] if first_too_long else None
