"""Candidates and records in Optuna's terms. Each knob with several values is a categorical parameter of its name."""

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from autotune.knobs.space import Space
from autotune.spec.data import Candidate
from autotune.spec.record import Record

RECORD = "record"  # the user attribute that holds a launch's whole record, as JSON


def distributions(space: Space) -> dict[str, BaseDistribution]:
    """Gives the study's search space."""
    return {name: CategoricalDistribution(values) for name, values in space.values.items() if len(values) > 1}


def of_candidate(space: Space, knobs: Candidate) -> Candidate:
    """Gives a candidate's parameters. A baseline may have values from outside the space, which are left out."""
    searched = {name: value for name, value in space.completed(knobs).items() if len(space.values.get(name, ())) > 1}
    return {name: value for name, value in searched.items() if value in space.values[name]}


def suggested(space: Space, trial: Trial) -> Candidate:
    """Has the trial's sampler draw each knob that applies, given those before it."""
    wanted: Candidate = {}
    for name, values in space.values.items():
        if len(values) > 1 and space.choices(name, space.nearest(wanted)):
            wanted[name] = trial.suggest_categorical(name, values)  # type: ignore[assignment]
    return space.nearest(wanted)


def record_of(trial: FrozenTrial) -> Record | None:
    """Gives the record of the launch that a study's trial stands for, if it stands for one."""
    stored = trial.user_attrs.get(RECORD)
    return Record.model_validate_json(stored) if stored and trial.state.is_finished() else None
