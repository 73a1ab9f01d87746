"""Corrects predicted step times with the trials so far, and says how sure it is.

A step's time is the sum of the dry run's parts, each with a weight that the trials teach: this machine's links may be
slower than assumed, or its arithmetic faster. What the parts miss is a Gaussian process over the knobs. All of it is
in logarithms, so errors are ratios:

    y(x) = log(sum over j of exp(w[j]) * p[j](x)) + g(x) + noise

    symbol  in the code        meaning
    y       measured           the log of a trial's time per update
    p       parts              the seconds that a dry run predicts for each part of a step
    w       log_weights        the log of each part's weight; its prior is normal, with mean 0 and covariance W
    W       _WEIGHT_COVARIANCE
    g       -                  the Gaussian process; candidates covary by the knobs in which they agree
    K       knob_covariance    the covariance of g
    J       jacobian           dy/dw, which is each part's share of the weighted sum
    C       covariance         J W J' + K + the noise, over the trials
    a       coefficients       inverse(C) (y - the prediction at w + J w)

The model is linearised at w, which Gauss-Newton moves towards W J' a. The posterior mean of g(x) is K(x, trials) a.
"""

import statistics
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.knobs.space import Space
from autotune.predict.parts import PARTS
from autotune.spec.estimate import Estimate
from autotune.spec.record import Record

Array = NDArray[np.float64]

# Standard deviations before any trial. Each knob has one of its own, `Knob.unexplained_speed`.
_SHARED_WEIGHT_DEVIATION = 1.5  # a whole machine can be several times slower than its rated figures
_OWN_WEIGHT_DEVIATION = 1.0  # and one part of it two or three times slower than the rest
_CANDIDATE_DEVIATION = 0.02  # what is particular to one combination of knobs
_WEIGHT_COVARIANCE = _SHARED_WEIGHT_DEVIATION**2 + _OWN_WEIGHT_DEVIATION**2 * np.eye(len(PARTS))

_FASTEST_KEPT = _LATEST_KEPT = 40  # trials, so that a proposal costs the same after a thousand of them
_ITERATIONS = 12  # each closes half of the gap, so less than a thousandth of it is left
_MIN_VARIANCE = 1e-12  # rounding can take one below zero


@dataclass(frozen=True)
class _Points:
    """Some candidates as arrays, with a row for each."""

    parts: Array
    values: NDArray[np.int64]  # a column for each knob, in which equal values have equal numbers
    knob_variances: Array

    @classmethod
    def of(cls, space: Space, estimates: list[Estimate]) -> "_Points":
        parts = [[estimate.predicted_seconds.get(part, 0.0) for part in PARTS] for estimate in estimates]
        candidates = [space.completed(estimate.knobs) for estimate in estimates]
        values = [[hash(str(candidate.get(knob.name))) for knob in space.knobs] for candidate in candidates]
        return cls(
            parts=np.reshape(parts, (-1, len(PARTS))),
            values=np.array(values, dtype=np.int64).reshape(-1, len(space.knobs)),
            knob_variances=np.array([knob.unexplained_speed**2 for knob in space.knobs]),
        )

    def log_seconds(self, log_weights: Array) -> Array:
        """Gives the logarithm of each weighted sum."""
        return np.asarray(np.log((self.parts * np.exp(log_weights)).sum(axis=1)))

    def jacobian(self, log_weights: Array) -> Array:
        """Gives J, each part's share of its weighted sum."""
        weighted = self.parts * np.exp(log_weights)
        return np.asarray(weighted / weighted.sum(axis=1)[:, None])

    def knob_covariance(self, other: "_Points") -> Array:
        """Gives K, with a row for each of these and a column for each of `other`."""
        agrees = self.values[:, None, :] == other.values[None, :, :]
        return np.asarray(agrees @ self.knob_variances + _CANDIDATE_DEVIATION**2 * agrees.all(axis=2))


class SpeedModel:
    """The posterior of step times, given the trials that were timed and have a dry run."""

    def __init__(self, space: Space, records: list[Record], noise: float) -> None:
        """`noise` is how much a log speed varies from one launch to the next."""
        timed = [record for record in records if record.estimate and record.update_seconds]
        fastest = sorted(timed[:-_LATEST_KEPT], key=lambda record: -record.speed)[:_FASTEST_KEPT]
        timed = fastest + timed[-_LATEST_KEPT:]
        self.noise = noise
        self._space = space
        self._trials = _Points.of(space, [record.estimate for record in timed if record.estimate])

        measured = np.log([statistics.median(record.update_seconds) for record in timed])
        noise_covariance = np.diag([self.noise_in(record) ** 2 for record in timed])
        unexplained = self._trials.knob_covariance(self._trials) + noise_covariance
        self._log_weights: Array = np.zeros(len(PARTS))
        for _ in range(_ITERATIONS):
            self._jacobian = self._trials.jacobian(self._log_weights)
            covariance = self._jacobian @ _WEIGHT_COVARIANCE @ self._jacobian.T + unexplained
            self._inverse_covariance = np.linalg.inv(covariance)
            residuals = measured - self._trials.log_seconds(self._log_weights) + self._jacobian @ self._log_weights
            self._coefficients = self._inverse_covariance @ residuals
            target = _WEIGHT_COVARIANCE @ self._jacobian.T @ self._coefficients
            self._log_weights = (self._log_weights + target) / 2  # whole steps can overshoot

    def noise_in(self, record: Record) -> float:
        """Gives the noise in one trial's speed. One that was stopped early had fewer updates to go by."""
        was_stopped_early = record.status == "slow" and len(record.update_seconds) == 1
        return 2 * self.noise if was_stopped_early else self.noise

    def log_seconds(self, estimates: list[Estimate]) -> Array:
        """Gives the posterior mean of y for each."""
        points = _Points.of(self._space, estimates)
        by_knobs = points.knob_covariance(self._trials) @ self._coefficients
        return np.asarray(points.log_seconds(self._log_weights) + by_knobs)

    def gains(self, estimates: list[Estimate], over: Estimate) -> tuple[Array, Array]:
        """Gives the mean and the standard deviation of y(over) - y(x), the logarithm of each one's speed-up."""
        points, other = _Points.of(self._space, estimates), _Points.of(self._space, [over])
        jacobian = points.jacobian(self._log_weights) - other.jacobian(self._log_weights)
        prior_variance = np.einsum("ij,jk,ik->i", jacobian, _WEIGHT_COVARIANCE, jacobian)
        prior_variance += 2 * (other.knob_covariance(other) - points.knob_covariance(other))[:, 0]
        with_trials = jacobian @ _WEIGHT_COVARIANCE @ self._jacobian.T  # the difference's covariance with each trial
        with_trials += points.knob_covariance(self._trials) - other.knob_covariance(self._trials)
        variance = prior_variance - ((with_trials @ self._inverse_covariance) * with_trials).sum(axis=1)
        mean = self.log_seconds([over]) - self.log_seconds(estimates)
        return mean, np.sqrt(np.maximum(variance, _MIN_VARIANCE))


def expected_gain(mean: float, deviation: float) -> float:
    """Gives the expected improvement: what a normal gain is worth when it is taken only if it turns out positive."""
    normal, score = statistics.NormalDist(), mean / deviation
    return mean * normal.cdf(score) + deviation * normal.pdf(score)
