"""`autotune.estimate`."""

import dataclasses
import os
from typing import Any

from autotune.api.desk import open_desk
from autotune.spec.base_config import stated
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.inputs import Inputs
from autotune.spec.job import Job, read_job
from autotune.spec.optimizer_block import optimizer_of
from autotune.spec.optimizers import change_of_algorithm
from autotune.spec.prediction import EstimateAnswer, Prediction
from autotune.spec.rules import why_not_together


def estimate(job: str | os.PathLike[str] | None = None, /, **options: Any) -> EstimateAnswer:
    """Dry-runs one config: its peak memory, what the peak is made of, and a prediction of its speed."""
    given = read_job(job, options)
    with open_desk(one_config(given)) as desk:
        space = desk.space()
        if reason := why_not_together(space.baseline, space.setup):
            raise BadInput(f"This config is invalid: {reason}.")
        found = desk.estimator(space.setup, space.baseline)
    if isinstance(found, str):
        raise RunFailed(f"This config cannot be dry-run, so only a trial can tell whether it fits: {found}")
    from autotune.search.advice import what_dominates

    prediction = Prediction.of(found, space.setup)
    unused = [name for name in desk.inputs.job.baseline if name not in space.baseline]
    today = given.baseline.get("optimizer") or optimizer_of(space.setup.base)
    change = change_of_algorithm(space.baseline.get("optimizer", today), today)
    notes = ([change] if change else []) + space.setup.notes + space.notes
    if missing := space.why_not_installed():
        notes.append(f"To train with it: {missing}.")
    return EstimateAnswer(
        **dict(prediction),
        setup=space.setup,
        advice=what_dominates(found, space.setup) if prediction.fits is False else [],
        notes=notes + [f"{name} has no effect on this config." for name in unused],
    )


def one_config(job: Job) -> Inputs:
    """The job whose baseline is the config to estimate."""
    knobs = job.baseline | job.set
    changes = {"baseline": knobs, "set": {}, "space": {"knobs": {}}, "optimizers": []}
    inputs = Inputs.read(job.model_copy(update=changes), check_batch=False)
    base = dict(inputs.base)
    if not job.global_batch and not stated(base, "train_batch_size"):
        # With no global batch to keep, DeepSpeed's default holds: the micro batch, with no accumulation.
        base["train_micro_batch_size_per_gpu"] = (
            knobs.get("micro_batch") or stated(base, "train_micro_batch_size_per_gpu") or 1
        )
        base["gradient_accumulation_steps"] = stated(base, "gradient_accumulation_steps") or 1
    inputs = dataclasses.replace(inputs, base=base)
    inputs.check_batch(job.gpus or 1)
    return inputs
