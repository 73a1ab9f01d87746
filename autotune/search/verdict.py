"""Holds an estimate against a job's limits."""

from autotune.export.command.steps import planned_steps
from autotune.knobs.build import build_config
from autotune.knobs.steps import outside_config
from autotune.predict import fit
from autotune.predict.step_time import range_of
from autotune.spec.estimate import Estimate
from autotune.spec.notes import Note, NoteKind
from autotune.spec.prediction import Prediction
from autotune.spec.setup import Setup


def prediction_of(estimate: Estimate, setup: Setup) -> Prediction:
    """Gives the estimate with its verdict, its speed and its config."""
    config = build_config(setup, estimate.knobs)
    steps = planned_steps if setup.script else outside_config
    has_limit = setup.memory_bytes or setup.host_memory_bytes
    return Prediction(
        **dict(estimate),
        parameters=setup.facts.parameters,
        trainable_parameters=setup.facts.trainable_parameters,
        fits=fit.share_of_limit(estimate, setup) <= 1 if has_limit else None,
        tight=fit.is_tight(estimate, setup),
        allowance_bytes=fit.allowance(estimate, setup),
        predicted_step_seconds=estimate.step_seconds,
        predicted_step_seconds_range=range_of(estimate, setup),
        predicted_tokens_per_s=setup.tokens_per_update / estimate.step_seconds,
        ds_config=config,
        outside_config=steps(setup, estimate.knobs, config, {}),
    )


def notes_on_retries(estimate: Estimate, subject: str) -> list[Note]:
    """Warns where the allocator would slow training by emptying its cache. `subject` names the config."""
    if not fit.is_slowed_by_retries(estimate):
        return []
    share = estimate.predicted_seconds["allocator_retries"] / estimate.step_seconds
    times = "once" if estimate.retries_per_update == 1 else f"{estimate.retries_per_update} times"
    text = (
        f"{subject} leaves the allocator so little room that it should have to free its cache and try again, "
        f"at least {times} in a step. That is counted as {share:.0%} of the step, and can cost more."
    )
    return [Note(NoteKind.ASSUMPTION, text)]
