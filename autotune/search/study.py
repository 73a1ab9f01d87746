"""Optuna's view of a search. The study is rebuilt from observations for every proposal, so it has no state to lose."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.spec.data import Candidate
from autotune.spec.record import Record
from autotune.spec.space import Space

_RANDOM_START = 5
_ASKS = 8
_RANDOM_DRAWS = 200
# TPE's cost grows with its history, so it sees only the best and the latest observations.
_BEST_KEPT, _LATEST_KEPT = 25, 50


@dataclass(frozen=True)
class Observation:
    knobs: Candidate
    speed: float
    # Above zero for what the config cannot do, such as the share by which it overshoots the memory.
    # Optuna ignores a trial that is told as failed, and would return to the same place.
    violation: float


def observation_of(record: Record) -> Observation:
    if record.tokens_per_s:
        return Observation(record.knobs, record.tokens_per_s, 0)
    # An out-of-memory error shows only a lower bound on the overshoot.
    overshoot = record.peak_bytes / record.cap_bytes - 1 if record.peak_bytes and record.cap_bytes else 0
    return Observation(record.knobs, 0, max(overshoot, 0.01) if record.status == "oom" else 1)


def propose(space: Space, seen: list[Observation], is_new: Callable[[Candidate], bool], seed: int) -> Candidate | None:
    """A candidate that `is_new` accepts. None once there is no such candidate."""
    with quiet():
        study = build_study(space, _most_telling(seen), seed)
        for _ in range(_ASKS):
            if is_new(candidate := _ask(study, space)):
                return candidate
    # TPE keeps returning to points that it has seen.
    generator = random.Random(seed)
    draws = (random_candidate(space, generator) for _ in range(_RANDOM_DRAWS))
    return next(filter(is_new, draws), None) or next(filter(is_new, space.candidates()), None)


def random_candidate(space: Space, generator: random.Random) -> Candidate:
    return space.nearest({name: generator.choice(values) for name, values in space.values.items()})


def build_study(space: Space, seen: list[Observation], seed: int) -> optuna.Study:
    sampler = optuna.samplers.TPESampler(
        seed=seed % 2**32, n_startup_trials=_RANDOM_START, multivariate=True, group=True, constant_liar=False
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for observation in seen:
        params = _params(space, observation.knobs)
        study.add_trial(
            optuna.trial.create_trial(
                params=params,
                distributions={name: _distribution(space, name) for name in params},
                value=observation.speed,
                constraints={"fits": observation.violation},
            )
        )
    return study


def _most_telling(seen: list[Observation]) -> list[Observation]:
    earlier = sorted(seen[:-_LATEST_KEPT], key=lambda observation: (max(0, observation.violation), -observation.speed))
    return earlier[:_BEST_KEPT] + seen[-_LATEST_KEPT:]


def _distribution(space: Space, name: str) -> BaseDistribution:
    """Ordered values are drawn by position, so that TPE learns from neighbours. Stages are not ordered in any cost."""
    values = space.values[name]
    if isinstance(values[0], str) or name == "zero_stage" or len(values) == 2:
        return CategoricalDistribution(values)
    return IntDistribution(0, len(values) - 1)


def _params(space: Space, knobs: Candidate) -> Candidate:
    params = {}
    for name, value in space.nearest(knobs).items():
        values = space.values[name]
        if len(values) > 1 and value in values:
            params[name] = values.index(value) if isinstance(_distribution(space, name), IntDistribution) else value
    return params


def _ask(study: optuna.Study, space: Space) -> Candidate:
    trial = study.ask()
    wanted: Candidate = {}
    for name, values in space.values.items():
        if len(values) > 1 and space.choices(name, space.nearest(wanted)):
            if isinstance(_distribution(space, name), IntDistribution):
                wanted[name] = values[trial.suggest_int(name, 0, len(values) - 1)]
            else:
                wanted[name] = trial.suggest_categorical(name, values)  # type: ignore[assignment]
    return space.nearest(wanted)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
