"""What a search has launched so far."""

import statistics

from autotune.knobs.families.compile import COMPILE
from autotune.knobs.space import Identity, Space
from autotune.search.noise import Noise, log_speeds
from autotune.search.prospects import may_win
from autotune.spec.data import Candidate, Value
from autotune.spec.record import Record

_CLEAR_IN_NOISE = 3  # the lead by which a compiled config has won
_FASTEST_KEPT = 20  # a slower one than these is no rival for the lead


class Launches:
    """The records of a search's trials and of their repeats, with the speed that each config has shown."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.all: list[Record] = []
        self.baseline: Record | None = None  # its trial, if that trained
        self.has_a_challenger = False  # another config than the baseline has trained, and may win
        self.compiles_tried: set[Value] = set()
        self._timed: dict[Identity, list[Record]] = {}  # each config's trial, and then its repeats
        self._mean_of_those_that_may_win: dict[Identity, float] = {}

    def add(self, record: Record) -> None:
        """Takes in a launch that ran to its end."""
        space, identity = self._space, self._space.identity(record.knobs)
        is_baseline = space.is_baseline(record.knobs)
        self.all.append(record)
        if COMPILE.is_on(record.knobs) and not is_baseline:
            self.compiles_tried.add(COMPILE.effect(record.knobs[COMPILE.name], space.setup))
        if not record.speed:
            return
        self._timed.setdefault(identity, []).append(record)
        if is_baseline:
            self.baseline = self._timed[identity][0]
        if may_win(record, space):
            self._mean_of_those_that_may_win[identity] = statistics.fmean(log_speeds(self._timed[identity]))
            self.has_a_challenger = self.has_a_challenger or not is_baseline

    @property
    def all_timed(self) -> list[Record]:
        """The first launch of each config that trained."""
        return [launches[0] for launches in self._timed.values()]

    @property
    def best(self) -> Record | None:
        """The trial of the fastest config that may win. A compiled one must lead clearly, for it costs minutes."""
        fastest = self.fastest()
        eager = next((record for record in fastest if not COMPILE.is_on(record.knobs)), None)
        if not eager or eager is fastest[0]:
            return next(iter(fastest), None)
        lead = self.mean_log_speed(fastest[0]) - self.mean_log_speed(eager)
        return fastest[0] if lead > _CLEAR_IN_NOISE * self.noise().deviation else eager

    def fastest(self) -> list[Record]:
        """Gives the trials of the fastest configs that may win, by their mean speed."""
        means = self._mean_of_those_that_may_win
        ranked = sorted(means, key=means.__getitem__, reverse=True)
        return [self._timed[identity][0] for identity in ranked[:_FASTEST_KEPT]]

    def trial_of(self, knobs: Candidate) -> Record | None:
        """Gives a config's trial, if it trained."""
        return next(iter(self._timed.get(self._space.identity(knobs), [])), None)

    def count(self, record: Record) -> int:
        """Counts the timed launches of a record's config."""
        return len(self._timed[self._space.identity(record.knobs)])

    def mean_log_speed(self, record: Record) -> float:
        """Gives the mean over the timed launches of a record's config."""
        return statistics.fmean(log_speeds(self._timed[self._space.identity(record.knobs)]))

    def noise(self) -> Noise:
        """Gives the noise between launches, as far as it is known."""
        return Noise.for_steering(list(self._timed.values()))
