"""TPE over a list of observations, which proposes dry runs, and trials where there can be no dry run.

Predictions change with every trial, so this study is made anew for each proposal.
"""

import contextlib
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.knobs.registry import KNOBS
from autotune.knobs.space import Space
from autotune.spec.data import Candidate
from autotune.spec.record import Record

RANDOM_START = 5  # half of Optuna's default, because a run has few trials
_ASKS = 8  # before TPE is taken to have nothing new
_SMALL_SPACE = 32  # candidates; going through fewer is quicker than asking TPE
_RANDOM_DRAWS = 200  # before the space is gone through in order, which can take long
MIN_OVERSHOOT = 0.01  # so that an out-of-memory trial always counts as infeasible
_SEEDS_APART = 100_003  # more than any run's proposals, so that no two jobs' seeds share one
# TPE's cost grows with its history, so it sees only the best and the latest observations.
_BEST_KEPT, _LATEST_KEPT = 25, 50


@dataclass(frozen=True)
class Observation:
    """What Optuna is told about one candidate."""

    knobs: Candidate
    speed: float
    # Above zero for what the config cannot do, such as the share by which it overshoots the memory.
    # Optuna ignores a trial that is told as failed, and would return to the same place.
    violation: float


def observation_of(record: Record) -> Observation:
    """Turns a trial's record into an observation."""
    if record.speed:
        return Observation(record.knobs, record.speed, violation=0)
    if record.status != "oom":
        return Observation(record.knobs, 0, violation=1)
    # An out-of-memory error shows only a lower bound on the overshoot.
    overshoot = record.peak_bytes / record.cap_bytes - 1 if record.peak_bytes and record.cap_bytes else 0
    return Observation(record.knobs, 0, violation=max(overshoot, MIN_OVERSHOOT))


def best_first(seen: list[Observation]) -> list[Observation]:
    """Sorts what fits by its speed, and after it the rest by how far it is from fitting."""
    return sorted(seen, key=lambda observation: (max(0, observation.violation), -observation.speed))


def seed_for(space: Space, proposals_so_far: int) -> int:
    """Gives the seed of the next proposal."""
    return space.setup.seed * _SEEDS_APART + proposals_so_far


def propose(space: Space, seen: list[Observation], is_new: Callable[[Candidate], bool], seed: int) -> Candidate | None:
    """Gives a candidate that `is_new` accepts, or None once there is no such candidate."""
    first = list(itertools.islice(space.candidates(), _SMALL_SPACE))
    if len(first) < _SMALL_SPACE and not any(map(is_new, first)):
        return None
    with quiet():
        study = build_study(space, _most_telling(seen), seed)
        for _ in range(_ASKS):
            candidate = _ask(study, space)
            if is_new(candidate):
                return candidate
    return any_new(space, is_new, random.Random(seed))  # TPE keeps returning to points that it has seen


def any_new(space: Space, is_new: Callable[[Candidate], bool], generator: random.Random) -> Candidate | None:
    """Gives a random candidate that `is_new` accepts, or None if there is no such candidate."""
    draws = (random_candidate(space, generator) for _ in range(_RANDOM_DRAWS))
    return next(filter(is_new, itertools.chain(draws, space.candidates())), None)


def random_candidate(space: Space, generator: random.Random) -> Candidate:
    """Draws each knob's value evenly."""
    return space.nearest({name: generator.choice(values) for name, values in space.values.items()})


def build_study(space: Space, seen: list[Observation], seed: int) -> optuna.Study:
    """Makes a TPE study that has been told of `seen`."""
    sampler = optuna.samplers.TPESampler(
        seed=seed % 2**32, n_startup_trials=RANDOM_START, multivariate=True, group=True, constant_liar=False
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    # TPE goes by rank alone, so putting what does not fit below the slowest acts as a constraint.
    # Optuna 4 and 5 have different interfaces for real ones.
    slowest = min((observation.speed for observation in seen), default=0)
    for observation in seen:
        params = _params(space, observation.knobs)
        study.add_trial(
            optuna.trial.create_trial(
                params=params,
                distributions={name: _distribution(space, name) for name in params},
                value=slowest - observation.violation if observation.violation > 0 else observation.speed,
            )
        )
    return study


def _most_telling(seen: list[Observation]) -> list[Observation]:
    return best_first(seen[:-_LATEST_KEPT])[:_BEST_KEPT] + seen[-_LATEST_KEPT:]


def _is_drawn_by_position(space: Space, name: str) -> bool:
    """Ordered values are drawn by their position, so that TPE learns from their neighbours."""
    return KNOBS[name].is_ordered and len(space.values[name]) > 2


def _distribution(space: Space, name: str) -> BaseDistribution:
    values = space.values[name]
    if _is_drawn_by_position(space, name):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(values)


def _params(space: Space, knobs: Candidate) -> Candidate:
    params = {}
    for name, value in space.nearest(space.completed(knobs)).items():
        values = space.values[name]
        if len(values) > 1 and value in values:
            params[name] = values.index(value) if _is_drawn_by_position(space, name) else value
    return params


def _ask(study: optuna.Study, space: Space) -> Candidate:
    trial = study.ask()
    wanted: Candidate = {}
    for name, values in space.values.items():
        if len(values) == 1 or not space.choices(name, space.nearest(wanted)):
            continue
        if _is_drawn_by_position(space, name):
            wanted[name] = values[trial.suggest_int(name, 0, len(values) - 1)]
        else:
            wanted[name] = trial.suggest_categorical(name, values)  # type: ignore[assignment]
    return space.nearest(wanted)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps Optuna's log lines and warnings out of the user's terminal."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
