"""One config's dry run, from a job to the answer of `estimate`."""

import dataclasses

from autotune.inputs.base.base_config import stated
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job
from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.space import Space
from autotune.search.verdict import prediction_of
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.estimate import NoEstimate
from autotune.spec.notes import Note, NoteKind, note_fields
from autotune.spec.optimizer_config import optimizer_of
from autotune.spec.optimizers import change_of_algorithm, optimizer_in
from autotune.spec.prediction import EstimateAnswer
from autotune.tuning.planner import open_planner


def estimate_job(job: Job) -> EstimateAnswer:
    """Dry-runs the one config that the job describes."""
    with open_planner(one_config(job)) as planner:
        space = planner.space()
        reason = space.why_not(space.baseline)
        if reason:
            raise BadInput(f"This config is invalid: {reason}.")
        found = planner.estimator(space.setup, space.baseline)
    if isinstance(found, NoEstimate):
        raise RunFailed(f"This config cannot be dry-run, so only a trial can tell whether it fits: {found.reason}")

    from autotune.search.advice import what_dominates  # it loads Optuna, which bad input should not wait for

    prediction = prediction_of(found, space.setup)
    return EstimateAnswer(
        **dict(prediction),
        setup=space.setup,
        advice=what_dominates(found, space.setup) if prediction.fits is False else [],
        **note_fields(_notes(job, space)),
    )


def one_config(job: Job) -> Inputs:
    """Gives the job whose baseline is the config to estimate."""
    knobs = job.baseline | job.set
    changes = {"baseline": knobs, "set": {}, "space": {"knobs": {}}, "optimizers": []}
    inputs = Inputs.read(job.model_copy(update=changes), check_batch=False)
    base = dict(inputs.base)
    if not job.global_batch and not stated(base, GLOBAL_BATCH_KEY):
        # With no global batch to keep, DeepSpeed's default holds: the micro batch, with no accumulation.
        base[MICRO_BATCH_KEY] = knobs.get(MICRO_BATCH.name) or stated(base, MICRO_BATCH_KEY) or 1
        base[ACCUMULATION_KEY] = stated(base, ACCUMULATION_KEY) or 1
    inputs = dataclasses.replace(inputs, base=base)
    inputs.check_batch(job.gpus or 1)
    return inputs


def _notes(job: Job, space: Space) -> list[Note]:
    notes = space.setup.assumptions + space.notes + space.missing_package_notes()
    own_optimizer = optimizer_in(job.baseline) or optimizer_of(space.setup.base)
    change = change_of_algorithm(optimizer_in(space.baseline) or own_optimizer, own_optimizer)
    if change:
        notes.insert(0, change)
    for name in job.baseline | job.set:
        if name not in space.baseline:
            notes.append(Note(NoteKind.NO_EFFECT, f"{name} has no effect on this config."))
    return notes
