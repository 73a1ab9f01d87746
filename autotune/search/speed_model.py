"""Corrects predicted step times with the trials so far, and says how sure it is.

A step's time is the sum of the dry run's parts, each with a weight that the trials teach: this machine's links
may be slower than assumed, or its arithmetic faster. What the parts miss is a Gaussian process over the knobs.
All of it is in logarithms, so errors are ratios.
"""

import statistics
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.dryrun.step_time import PARTS
from autotune.spec.estimate import Estimate
from autotune.spec.knobs import KNOBS
from autotune.spec.record import Record
from autotune.spec.trial import TrialLength

Array = NDArray[np.float64]

# Standard deviations before any trial:
_OF_ALL_WEIGHTS, _OF_ONE_WEIGHT = 1.5, 1.0
_OF_A_KNOB, _OF_A_CANDIDATE = 0.02, 0.02
# Dry runs are blind to compile, and half blind to which kernel does the work.
_OF_THESE_KNOBS = {"compile": 0.2, "attention": 0.05, "optimizer": 0.03, "zero_stage": 0.05, "overlap_comm": 0.04}
_LEAST_NOISE = 0.02
_FASTEST_KEPT = _LATEST_KEPT = 40  # so that a proposal costs the same after a thousand trials
_ITERATIONS = 12

_WEIGHT_COVARIANCE = _OF_ALL_WEIGHTS**2 + _OF_ONE_WEIGHT**2 * np.eye(len(PARTS))
_KNOB_VARIANCES = np.array([_OF_THESE_KNOBS.get(name, _OF_A_KNOB) ** 2 for name in KNOBS])


def noise_of(records: list[Record]) -> float:
    """How much a speed differs from one measurement to the next, as a share of it."""
    spreads = [r.tokens_per_s_spread / r.tokens_per_s for r in records if r.tokens_per_s_spread and r.tokens_per_s]
    return max(_LEAST_NOISE, statistics.median(spreads[-_LATEST_KEPT:] or [0]))


@dataclass(frozen=True)
class _Points:
    parts: Array
    knobs: NDArray[np.int64]

    @classmethod
    def of(cls, estimates: list[Estimate]) -> "_Points":
        parts = [[estimate.predicted_seconds[part] for part in PARTS] for estimate in estimates]
        knobs = [[hash(str(estimate.knobs.get(name))) for name in KNOBS] for estimate in estimates]
        return cls(np.reshape(parts, (-1, len(PARTS))), np.array(knobs, dtype=np.int64).reshape(-1, len(KNOBS)))

    def weighted(self, log_weights: Array) -> tuple[Array, Array]:
        """The logarithm of each sum, and each part's share in it."""
        parts = self.parts * np.exp(log_weights)
        totals = parts.sum(axis=1)
        return np.log(totals), parts / totals[:, None]

    def knob_covariance(self, other: "_Points") -> Array:
        same = self.knobs[:, None, :] == other.knobs[None, :, :]
        return np.asarray(same @ _KNOB_VARIANCES + _OF_A_CANDIDATE**2 * same.all(axis=2))


class SpeedModel:
    def __init__(self, records: list[Record]) -> None:
        timed = [record for record in records if record.estimate and record.update_seconds]
        fastest = sorted(timed[:-_LATEST_KEPT], key=lambda record: -(record.tokens_per_s or 0))[:_FASTEST_KEPT]
        timed = fastest + timed[-_LATEST_KEPT:]
        self.noise = noise_of(timed)
        self._seen = _Points.of([record.estimate for record in timed if record.estimate])
        measured = np.log([statistics.median(record.update_seconds) for record in timed])
        noises = np.diag([self.noise_in(record) ** 2 for record in timed])
        unexplained = self._seen.knob_covariance(self._seen) + noises
        self._log_weights = np.zeros(len(PARTS))
        for _ in range(_ITERATIONS):  # Gauss-Newton, in half steps
            predicted, self._shares = self._seen.weighted(self._log_weights)
            self._inverse = np.linalg.inv(self._shares @ _WEIGHT_COVARIANCE @ self._shares.T + unexplained)
            self._pull = self._inverse @ (measured - predicted + self._shares @ self._log_weights)
            self._log_weights = (self._log_weights + _WEIGHT_COVARIANCE @ self._shares.T @ self._pull) / 2

    def noise_in(self, record: Record) -> float:
        """A trial that was stopped early had fewer updates to go by."""
        return self.noise * (2 if len(record.update_seconds) < TrialLength().least_timed else 1)

    def log_seconds(self, estimates: list[Estimate]) -> Array:
        points = _Points.of(estimates)
        return np.asarray(points.weighted(self._log_weights)[0] + points.knob_covariance(self._seen) @ self._pull)

    def gains(self, estimates: list[Estimate], over: Estimate) -> tuple[Array, Array]:
        """The mean and the standard deviation of the logarithm of each one's speed-up over `over`."""
        points, other = _Points.of(estimates), _Points.of([over])
        shares = points.weighted(self._log_weights)[1] - other.weighted(self._log_weights)[1]
        prior = np.einsum("ij,jk,ik->i", shares, _WEIGHT_COVARIANCE, shares)
        prior += 2 * (other.knob_covariance(other) - points.knob_covariance(other))[:, 0]
        shared = shares @ _WEIGHT_COVARIANCE @ self._shares.T
        shared += points.knob_covariance(self._seen) - other.knob_covariance(self._seen)
        variance = prior - ((shared @ self._inverse) * shared).sum(axis=1)
        return self.log_seconds([over]) - self.log_seconds(estimates), np.sqrt(np.maximum(variance, 1e-12))


def expected_gain(mean: float, deviation: float) -> float:
    """Of taking a candidate only if it turns out faster."""
    normal, score = statistics.NormalDist(), mean / deviation
    return mean * normal.cdf(score) + deviation * normal.pdf(score)
