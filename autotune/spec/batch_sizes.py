"""The global batch and the baseline's micro batch, from whatever a job and its base config state."""

import math

from autotune.spec import base_config
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.job import Job
from autotune.spec.rules import why_not_micro_batch

DEFAULT_DEVICE_BATCH = 8


def base_micro_batch(base: Config, global_batch: int, gpus: int) -> int | None:
    total, micro_batch, accumulation = (base_config.stated(base, key) for key in base_config.BATCH_KEYS)
    if micro_batch:
        return int(micro_batch)
    if not total and not accumulation:
        return None
    if accumulation is None and "gradient_accumulation_steps" in base:
        return None
    size, rest = divmod(total or global_batch, gpus * (accumulation or 1))
    return None if rest else int(size)


def global_batch_of(job: Job, base: Config, gpus: int) -> int:
    total, micro_batch, accumulation = (base_config.stated(base, key) for key in base_config.BATCH_KEYS)
    if micro_batch and (accumulation or (job.base is not None and "gradient_accumulation_steps" not in base)):
        total = total or micro_batch * (accumulation or 1) * gpus
    every_micro_batch = math.lcm(
        micro_batch or 1, *(int(values.get("micro_batch", 1)) for values in (job.set, job.baseline))
    )
    size = int(job.global_batch or total or gpus * every_micro_batch * (accumulation or DEFAULT_DEVICE_BATCH))
    if size % gpus:
        nearest = sorted({max(gpus, size - size % gpus), size - size % gpus + gpus})
        raise BadInput(
            f"global_batch: {gpus} ranks cannot divide {size}. The nearest is {' or '.join(map(str, nearest))}."
        )
    today = job.baseline.get("micro_batch") or base_micro_batch(base, size, gpus)
    source = "baseline" if "micro_batch" in job.baseline else "the base config (override it with --baseline)"
    for option, micro in (("set", job.set.get("micro_batch")), (source, today)):
        if micro and (reason := why_not_micro_batch(int(micro), size, gpus)):
            raise BadInput(f"{option}: micro_batch={micro}: {reason}.")
    return size
