"""The test of whether a challenger is faster than the baseline, which is looked at after every launch.

The means come only from launches made after the challenger was chosen, so its luck in the search counts for nothing.
The interval is Student's, for a difference of two means. Each look is a new chance of a false win, so a look that would
end the duel early needs a wider interval than the last does. benchmarks/false_wins.py measures the error of them all.
"""

import math
from dataclasses import dataclass

from autotune.search.contender import Contender
from autotune.search.noise import Noise
from autotune.spec.outcome import SpeedUp

# Student's t by degrees of freedom, from 2 on, for an interval of 99% and one of 95%.
_STUDENT_TO_STOP_EARLY = (9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17)
_STUDENT_AT_THE_END = (4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
_LEAST_FREEDOM = 2
_AMPLE_FREEDOM = 4
_LEAST_DEVIATION = 0.003  # launches that agree better than this do so by chance


@dataclass(frozen=True)
class Duel:
    """A challenger against the baseline. The runs of `others` tell only about the noise."""

    challenger: Contender
    baseline: Contender
    others: list[Contender]

    @property
    def due(self) -> Contender:
        """Whose turn it is. They alternate, so that a drift in the machine's speed favours neither."""
        return self.challenger if len(self.challenger.fresh) <= len(self.baseline.fresh) else self.baseline

    @property
    def is_won_early(self) -> bool:
        """Whether the win is so clear that no more launches are needed."""
        return _is_a_win(self._interval(_STUDENT_TO_STOP_EARLY))

    @property
    def is_won(self) -> bool:
        """Whether the whole interval is above 1, if this look is the last."""
        return _is_a_win(self.speed_up())

    def speed_up(self) -> SpeedUp | None:
        """Gives the challenger's speed-up as of now, once there are enough launches for an interval."""
        return self._interval(_STUDENT_AT_THE_END)

    def _interval(self, student: tuple[float, ...]) -> SpeedUp | None:
        ours, theirs = len(self.challenger.fresh), len(self.baseline.fresh)
        noise = self._noise()
        if not ours or not theirs or noise.degrees_of_freedom < _LEAST_FREEDOM:
            return None
        factor = student[min(noise.degrees_of_freedom - _LEAST_FREEDOM, len(student) - 1)]
        width = factor * max(noise.deviation, _LEAST_DEVIATION) * math.sqrt(1 / ours + 1 / theirs)
        gain = self.challenger.log_speed - self.baseline.log_speed
        return SpeedUp(
            ratio=math.exp(gain), low=math.exp(gain - width), high=math.exp(gain + width), rounds=min(ours, theirs)
        )

    def _noise(self) -> Noise:
        """The baseline was not chosen for its speed, so its earlier launches can help while the runs are few."""
        of_challengers = [contender.fresh for contender in (self.challenger, *self.others)]
        noise = Noise.pooled([*of_challengers, self.baseline.fresh])
        if noise.degrees_of_freedom >= _AMPLE_FREEDOM:
            return noise
        return Noise.pooled([*of_challengers, self.baseline.launches])


def _is_a_win(speed_up: SpeedUp | None) -> bool:
    return speed_up is not None and speed_up.low > 1
