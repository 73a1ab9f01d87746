"""The Optuna study that steers a run. It is asked for candidates, and told every result with its constraint."""

import contextlib
from collections.abc import Iterator

import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from autotune.knobs.space import Identity, Space
from autotune.search import parameters
from autotune.search.study import RANDOM_START, Observation, observation_of, quiet
from autotune.spec.data import Candidate
from autotune.spec.errors import RunFailed
from autotune.spec.record import Record

CONSTRAINT = "fits"
# Optuna 4 has no constraints that work with every sampler. There the value alone ranks what does not fit last.
_HAS_CONSTRAINTS = hasattr(optuna.Trial, "set_constraint")


def sampler_named(name: str, seed: int) -> BaseSampler:
    """Makes one of Optuna's own samplers."""
    seed %= 2**32
    with quiet():
        if name == "random":
            return RandomSampler(seed)
        return TPESampler(seed=seed, n_startup_trials=RANDOM_START, multivariate=True, group=True)


class Steering:
    """Holds a run's study in memory. The records are the truth, so a run that resumes tells them all again."""

    def __init__(self, space: Space, sampler: BaseSampler) -> None:
        self._space = space
        with quiet():
            self.study = optuna.create_study(direction="maximize", sampler=sampler)
        self.is_exhausted = False  # a sampler that goes through a list has said so
        self._asked: dict[Identity, list[optuna.Trial]] = {}  # waiting for their results
        self._known: dict[Identity, Observation] = {}

    def ask(self) -> Candidate:
        """Gives the sampler's next candidate, whose result is then owed to the study."""
        with self._calling_the_sampler():
            trial = self.study.ask()
            knobs = parameters.suggested(self._space, trial)
        self._asked.setdefault(self._space.identity(knobs), []).append(trial)
        return knobs

    def tell(self, record: Record) -> None:
        """Tells the study of a trial, also of one that it did not propose, such as the baseline's."""
        attributes = {parameters.RECORD: record.model_dump_json()} if record.launched else {}
        self._tell(observation_of(record), attributes)

    def answer_without_a_launch(self, knobs: Candidate, violation: float) -> None:
        """Tells the result that the candidate had before, or else that it is ruled out by this much."""
        self._tell(self._known.get(self._space.identity(knobs)) or Observation(knobs, 0, violation), {})

    def _tell(self, observation: Observation, attributes: dict[str, str]) -> None:
        identity = self._space.identity(observation.knobs)
        if attributes:
            self._known[identity] = observation
        # Nothing is told as failed, because samplers ignore such a trial, and return to the same place.
        value = observation.speed - observation.violation
        constraints = {CONSTRAINT: observation.violation} if _HAS_CONSTRAINTS else {}
        if not self._asked.get(identity):
            self._add(observation.knobs, value, constraints, attributes)
            return
        trial = self._asked[identity].pop()
        for name, text in attributes.items():
            trial.set_user_attr(name, text)
        for name, violation in constraints.items():
            trial.set_constraint(name, violation)
        try:
            with quiet():
                self.study.tell(trial, value)
        except RuntimeError:  # so the grid and brute-force samplers try to stop a study that nobody optimizes
            self.is_exhausted = True

    def _add(self, knobs: Candidate, value: float, constraints: dict[str, float], attributes: dict[str, str]) -> None:
        params = parameters.of_candidate(self._space, knobs)
        distributions = {name: each for name, each in parameters.distributions(self._space).items() if name in params}
        with quiet():
            trial = optuna.trial.create_trial(
                state=TrialState.COMPLETE,
                value=value,
                params=params,
                distributions=distributions,
                user_attrs=attributes,
                **({"constraints": constraints} if constraints else {}),  # type: ignore[arg-type]
            )
            self.study.add_trial(trial)

    @contextlib.contextmanager
    def _calling_the_sampler(self) -> Iterator[None]:
        try:
            with quiet():
                yield
        except (ValueError, KeyError, ImportError) as error:
            names = ", ".join(parameters.distributions(self._space))
            raise RunFailed(
                f"sampler: {type(self.study.sampler).__name__} could not draw a config: {error} "
                f"It must draw these categorical parameters: {names}."
            ) from error
