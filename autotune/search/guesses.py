"""Guesses what a dry run would show of a candidate, from those of others.

It is a Gaussian process. Two candidates covary by a product with a factor for each knob, which is 1 where they agree.
So what a knob did to one candidate is expected of it on a similar one, and a knob that never varied is worth a look.
"""

import numpy as np
from numpy.typing import NDArray

from autotune.knobs.space import Space
from autotune.spec.data import Candidate

Array = NDArray[np.float64]

# The least factor, for values that are far apart. The knobs that every line of an answer shows usually matter most.
_LEAST_FACTOR_OF_A_MAIN_KNOB = 0.5
_LEAST_FACTOR = 0.85
_STEPS_THAT_ARE_FAR = 1.5  # among a knob's ordered values
_JITTER = 1e-4  # keeps the covariance invertible
_MIN_DEVIATION = 0.05  # a few findings that happen to be alike do not show that all are


class Guesses:
    """Gives a mean and a standard deviation for any figure of some unseen candidates."""

    def __init__(self, space: Space, seen: list[Candidate], unseen: list[Candidate]) -> None:
        self._space = space
        self._knobs = [knob for knob in space.knobs if len(space.values.get(knob.name, ())) > 1]
        known, wanted = self._positions(seen), self._positions(unseen)
        between = self._correlation(wanted, known)
        self._inverse = np.linalg.inv(self._correlation(known, known) + _JITTER * np.eye(len(seen)))
        self._weights = between @ self._inverse
        self._unexplained = np.maximum(_JITTER, 1 - (self._weights * between).sum(axis=1))

    def of(self, figures: Array) -> tuple[Array, Array]:
        """Guesses the figure of each unseen candidate, given that of each seen one."""
        centred = figures - figures.mean()
        deviation = max(_MIN_DEVIATION, np.sqrt(centred @ self._inverse @ centred / len(figures)))
        return figures.mean() + self._weights @ centred, deviation * np.sqrt(self._unexplained)

    def _positions(self, candidates: list[Candidate]) -> Array:
        """Gives each value's place among its knob's values. One that is not among them gets the first."""
        rows = []
        for candidate in candidates:
            settings = [(self._space.values[knob.name], candidate.get(knob.name)) for knob in self._knobs]
            rows.append([values.index(value) if value in values else 0 for values, value in settings])
        return np.array(rows, dtype=np.float64).reshape(len(candidates), len(self._knobs))

    def _correlation(self, some: Array, others: Array) -> Array:
        correlation = np.ones((len(some), len(others)))
        for column, knob in enumerate(self._knobs):
            steps = some[:, None, column] - others[None, :, column]
            is_graded = knob.is_ordered and len(self._space.values[knob.name]) > 2
            likeness = np.exp(-((steps / _STEPS_THAT_ARE_FAR) ** 2) / 2) if is_graded else steps == 0
            least = _LEAST_FACTOR_OF_A_MAIN_KNOB if knob.is_main else _LEAST_FACTOR
            correlation *= least + (1 - least) * likeness
        return correlation
