"""The global batch and the baseline's micro batch, from whatever a job and its base config state."""

import math

from autotune.inputs.base.base_config import stated
from autotune.inputs.job import Job
from autotune.inputs.layout import baseline_layout
from autotune.knobs.families.batch import MICRO_BATCH, why_not_micro_batch
from autotune.spec.data import Config, Value
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY
from autotune.spec.errors import BadInput
from autotune.spec.limits import MAX_GLOBAL_BATCH
from autotune.spec.parallel import ParallelDims
from autotune.spec.units import counted

# Where nothing states a global batch. It leaves the search a choice of four micro batches.
DEFAULT_ACCUMULATION = 8


def stated_global_batch(base: Config, ranks: int) -> int | None:
    """Gives the samples in an update by the base config's train_batch_size, or None if it has none.

    Under tensor parallelism, DeepSpeed's figure counts a sample once for every rank that works on it.
    """
    figure = stated(base, GLOBAL_BATCH_KEY)
    if not figure:
        return None
    dims = ParallelDims.of(ranks, baseline_layout(base, {}))
    by_its_parts = dims.global_batch(stated(base, MICRO_BATCH_KEY) or 0, stated(base, ACCUMULATION_KEY) or 0)
    is_true_count = figure == by_its_parts or figure % dims.tensor != 0
    return int(figure if is_true_count else figure // dims.tensor)


def base_micro_batch(base: Config, global_batch: int, dims: ParallelDims) -> int | None:
    """Gives the micro batch that the base config states or implies, or None if it leaves that open."""
    micro_batch = stated(base, MICRO_BATCH_KEY)
    if micro_batch:
        return int(micro_batch)
    in_base = stated_global_batch(base, dims.ranks)
    accumulation = stated(base, ACCUMULATION_KEY)
    if not in_base and not accumulation:
        return None
    if accumulation is None and ACCUMULATION_KEY in base:  # it is "auto", where a missing one would mean 1
        return None
    min_global_batch = dims.global_batch(micro_batch=1, accumulation=accumulation or 1)
    micro_batch, rest = divmod(in_base or global_batch, min_global_batch)
    return None if rest else int(micro_batch)


def global_batch_of(job: Job, base: Config, dims: ParallelDims, widest: ParallelDims) -> int:
    """Gives the job's global batch, or raises `BadInput` if the ranks or a given micro batch cannot make it.

    `dims` is the baseline's layout, and `widest` the one with the fewest replicas that the job allows.
    """
    global_batch = int(job.global_batch or _base_global_batch(job, base, dims) or _default_batch(job, base, dims))
    if global_batch > MAX_GLOBAL_BATCH:  # one that is stated has been checked, so this is a product
        raise BadInput(
            f"global_batch: the ranks, the micro batch and the accumulation make {global_batch:,}, which is past the "
            f"limit of {MAX_GLOBAL_BATCH:,} sequences. Check them for a slip, or give --global-batch."
        )
    _check_divisible(global_batch, widest)
    _check_micro_batch(job.set.get(MICRO_BATCH.name), "set", global_batch, widest)
    if global_batch % dims.data:  # then the baseline is invalid, and the answer says so
        return global_batch
    if MICRO_BATCH.name in job.baseline:
        _check_micro_batch(job.baseline[MICRO_BATCH.name], "baseline", global_batch, dims)
    else:
        source = "the base config (override it with --baseline)"
        _check_micro_batch(base_micro_batch(base, global_batch, dims), source, global_batch, dims)
    return global_batch


def _base_global_batch(job: Job, base: Config, dims: ParallelDims) -> int | None:
    global_batch = stated_global_batch(base, dims.ranks)
    if global_batch:
        return global_batch
    micro_batch = stated(base, MICRO_BATCH_KEY)
    accumulation = stated(base, ACCUMULATION_KEY)
    if job.base is not None and ACCUMULATION_KEY not in base:
        accumulation = 1  # as DeepSpeed reads the user's own config; the stock config leaves it open
    if micro_batch and accumulation:
        return dims.global_batch(micro_batch, accumulation)
    return None


def _default_batch(job: Job, base: Config, dims: ParallelDims) -> int:
    """Gives a global batch that suits every micro batch which the user has named."""
    named = [stated(base, MICRO_BATCH_KEY), job.set.get(MICRO_BATCH.name), job.baseline.get(MICRO_BATCH.name)]
    common_multiple = math.lcm(*(int(micro_batch) for micro_batch in named if micro_batch))
    return dims.global_batch(common_multiple, stated(base, ACCUMULATION_KEY) or DEFAULT_ACCUMULATION)


def _check_divisible(global_batch: int, dims: ParallelDims) -> None:
    below = dims.replica_batch(global_batch) * dims.data
    if below == global_batch:
        return
    above = below + dims.data
    nearest = f"{below} or {above}" if below else str(above)
    replicas = counted(dims.data, "rank")
    if dims.replica > 1:
        replicas = f"{counted(dims.data, 'replica')} of {dims.replica} ranks"
    raise BadInput(f"global_batch: {replicas} cannot divide {global_batch}. The nearest is {nearest}.")


def _check_micro_batch(micro_batch: Value | None, source: str, global_batch: int, dims: ParallelDims) -> None:
    if not micro_batch:
        return
    reason = why_not_micro_batch(int(micro_batch), global_batch, dims)
    if reason:
        raise BadInput(f"{source}: {MICRO_BATCH.name}={micro_batch}: {reason}.")
