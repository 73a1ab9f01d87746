"""How much a config's speed varies from one launch to the next.

That is more than it varies within a launch, where the same processes have the same memory and the same neighbours.
Speeds are compared as logarithms, so noise is a ratio, and every config is taken to have the same.
"""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from autotune.spec.record import Record

_MIN_NOISE = 0.01  # the search trusts no timing further than this, whatever a few launches suggest
_QUIET = 0.025  # up to this much noise, a few launches tell all that is worth knowing
_QUIET_BY_ONE_REPEAT = 0.017  # two launches can agree by chance


class Noise(NamedTuple):
    """The standard deviation of a log speed, and the degrees of freedom that it rests on."""

    deviation: float
    degrees_of_freedom: int

    @classmethod
    def pooled(cls, groups: Iterable[list[Record]]) -> "Noise":
        """Pools the variance of groups of launches, each of one config."""
        repeated = [log_speeds(launches) for launches in groups if len(launches) > 1]
        degrees_of_freedom = sum(len(speeds) - 1 for speeds in repeated)
        squares = sum(statistics.variance(speeds) * (len(speeds) - 1) for speeds in repeated)
        return cls(math.sqrt(squares / max(1, degrees_of_freedom)), degrees_of_freedom)

    @classmethod
    def for_steering(cls, groups: list[list[Record]]) -> "Noise":
        """Gives a figure even before any config has run twice: the spread within launches counts as one repeat."""
        measured = cls.pooled(groups)
        spreads = [run.tokens_per_s_spread / run.speed for runs in groups for run in runs if run.tokens_per_s_spread]
        squares = statistics.median(spreads or [0]) ** 2 + measured.degrees_of_freedom * measured.deviation**2
        deviation = math.sqrt(squares / (1 + measured.degrees_of_freedom))
        return cls(max(_MIN_NOISE, deviation), measured.degrees_of_freedom)

    @property
    def is_quiet(self) -> bool:
        """Whether the machine repeats its timings well."""
        return self.deviation <= (_QUIET if self.degrees_of_freedom > 1 else _QUIET_BY_ONE_REPEAT)


def log_speeds(launches: list[Record]) -> list[float]:
    """Gives the logarithm of each launch's speed."""
    return [math.log(launch.speed) for launch in launches]
