"""The order of the contenders, by all that is known of their speeds."""

import math

from autotune.knobs.families.compile import COMPILE
from autotune.knobs.space import Space
from autotune.search.agreement import disagreement
from autotune.search.contender import Contender
from autotune.search.noise import Noise
from autotune.search.speed_model import SpeedModel
from autotune.spec.optimizers import algorithm_in

WIDEST_TIE = 0.03  # in log speed: however noisy the machine, no more than this is given up for headroom
_MOST_LUCK = 2  # in standard errors; the predictions may move a measured speed no further


class Ranking:
    """Expects of each contender its measured speed, drawn towards the corrected prediction as far as noise allows."""

    def __init__(self, space: Space, contenders: list[Contender]) -> None:
        self._space = space
        self.noise = Noise.for_steering([contender.launches for contender in contenders])
        self._expected = {contender: contender.mean_of_all for contender in contenders}
        if not disagreement(contender.found for contender in contenders):
            self._weigh_predictions([each for each in contenders if each.found.estimate and each.found.update_seconds])

    def gain(self, contender: Contender, over: Contender) -> float:
        """Gives the expected difference in log speed."""
        return self._expected[contender] - self._expected[over]

    def best(self, contenders: list[Contender]) -> Contender:
        """Gives the fastest. Of those that tie, it is one that asks nothing new of the user, with the most headroom."""
        tied = self._within(2 * self.noise.deviation, contenders)
        least = min(map(self._burden, tied))
        tied = self._within(self.noise.deviation / 2, [each for each in tied if self._burden(each) == least])
        return min(tied, key=lambda contender: contender.found.peak_bytes or 0)

    def _within(self, margin: float, contenders: list[Contender]) -> list[Contender]:
        fastest = max(contenders, key=self._expected.__getitem__)
        return [contender for contender in contenders if self.gain(fastest, contender) <= min(WIDEST_TIE, margin)]

    def _burden(self, contender: Contender) -> tuple[bool, bool]:
        """Tells whether it changes the optimizer's algorithm, and whether it compiles."""
        knobs = contender.found.knobs
        return algorithm_in(knobs) != algorithm_in(self._space.baseline), COMPILE.is_on(knobs)

    def _weigh_predictions(self, contenders: list[Contender]) -> None:
        launches = [
            launch.model_copy(update={"estimate": contender.found.estimate})
            for contender in contenders
            for launch in contender.launches
        ]
        model = SpeedModel(self._space, sorted(launches, key=lambda launch: launch.number), self.noise.deviation)
        log_seconds = model.log_seconds([each.found.estimate for each in contenders if each.found.estimate])
        for contender, seconds in zip(contenders, log_seconds, strict=True):
            measured = self._expected[contender]
            predicted = math.log(self._space.setup.tokens_per_update) - float(seconds)
            luck = _MOST_LUCK * self.noise.deviation / math.sqrt(len(contender.launches))
            self._expected[contender] = min(max(predicted, measured - luck), measured + luck)
