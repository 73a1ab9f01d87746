"""Decides from a dry run whether a candidate is worth launching. Measured peaks correct it as the run goes on."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from autotune.predict import fit
from autotune.search.agreement import disagrees
from autotune.spec.estimate import Estimate
from autotune.spec.record import Record, Status
from autotune.spec.setup import Setup
from autotune.spec.units import format_size

# How far too high a dry run may be, which is also what the benchmarks hold it to.
_KNOWN_ERROR = {"cpu": 0.01, "cuda": 0.03}
# The same for a dry run on other libraries than the trials'. Versions differ by whole copies of the weights.
_ERROR_ON_OTHER_LIBRARIES = 0.5
_REMEMBERED = 50  # trials, so that the gate's cost does not grow with the run

# Rough chances of fitting. They only weight a candidate's expected gain, so none is zero.
_CHANCE_ABOVE_A_FAILURE = 0.05  # something smaller has run out of memory
_CHANCE_OVER_THE_LIMIT = 0.1  # but within the dry run's error
_CHANCE_IF_FRAGMENTED = 0.25  # the tensors have room, but not with what the allocator loses between them


class Refusal(NamedTuple):
    """The status and the reason that are recorded for a candidate which is not launched."""

    status: Status
    reason: str


class Gate:
    """Holds estimates against the limits, in the light of the peaks that trials have measured."""

    def __init__(self, setup: Setup) -> None:
        self.is_trusting = True  # until a trial disagrees with its dry run
        self._setup = setup
        self._ratios: deque[float] = deque(maxlen=_REMEMBERED)  # of measured to estimated peak
        self._typical_ratio = 1.0
        self._lowest_ratio = 1.0
        self._caps: deque[int] = deque(maxlen=_REMEMBERED)
        self._cap: int | None = None
        # These three are estimates, of candidates whose fate is known.
        self._smallest_that_ran_out = math.inf
        self._largest_that_fitted = 0
        self._smallest_that_filled_the_host = math.inf

    def learn(self, record: Record) -> None:
        """Takes in what a trial measured."""
        estimate = record.estimate
        if record.cap_bytes:
            # One reading can be low, beside another process, or high, from a trial that ended before its warm-up did.
            self._caps.append(record.cap_bytes)
            self._cap = statistics.median_high(self._caps)
        if not record.launched or not estimate or estimate.caveat:
            return
        estimate = estimate.without_save()  # which no search trial makes
        self.is_trusting = self.is_trusting and not disagrees(record)
        if record.status == "oom":
            self._smallest_that_ran_out = min(self._smallest_that_ran_out, estimate.peak_bytes)
        elif record.status == "host_oom" and self._held_most_of_the_host(record):
            self._smallest_that_filled_the_host = min(self._smallest_that_filled_the_host, estimate.host_peak_bytes)
        elif record.speed and record.peak_bytes:
            self._largest_that_fitted = max(self._largest_that_fitted, estimate.peak_bytes)
            self._ratios.append(record.peak_bytes / estimate.peak_bytes)
            self._typical_ratio = statistics.median(self._ratios)
            # An estimate that was too low once need not be again, so only evidence of too high ones widens the gate.
            self._lowest_ratio = min(1.0, *self._ratios)

    def load(self, estimate: Estimate, lost_bytes: int = 0) -> float:
        """Gives the share of the tighter limit that the candidate's tensors should take, with `lost_bytes` more."""
        estimate = estimate.without_save()
        cap = self._cap or fit.room_for_tensors(self._setup)
        device_load = (estimate.peak_bytes * self._typical_ratio + lost_bytes) / cap if cap else 0
        return max(device_load, fit.host_load(estimate, self._setup))

    def chance(self, estimate: Estimate) -> float:
        """Gives a rough chance of fitting. Near the limit it is worth a trial, because the winner is usually there."""
        estimate = estimate.without_save()
        if estimate.host_peak_bytes >= self._smallest_that_filled_the_host:
            return _CHANCE_ABOVE_A_FAILURE
        if estimate.peak_bytes <= self._largest_that_fitted:
            return 1.0
        if estimate.peak_bytes >= self._smallest_that_ran_out:
            return _CHANCE_ABOVE_A_FAILURE
        load = self.load(estimate)
        if load > 1:
            return _CHANCE_OVER_THE_LIMIT
        if self._setup.on_cpu:
            return 1.0
        # No GPU has confirmed the allocator's model, so it only lowers the chance, and never refuses a launch.
        load = self.load(estimate, fit.fragmentation(estimate, self._setup))
        if load > 1:
            return _CHANCE_IF_FRAGMENTED
        if load <= fit.TIGHT_SHARE:
            return 1.0
        return statistics.NormalDist(load, _KNOWN_ERROR["cuda"]).cdf(1)

    def refusal(self, estimate: Estimate) -> Refusal | None:
        """Refuses a candidate that clearly cannot fit."""
        if estimate.caveat or not self.is_trusting:
            return None
        estimate = estimate.without_save()
        error = _KNOWN_ERROR[self._setup.hardware.device]
        if self._setup.dry_runs_on_other_libraries:
            error = _ERROR_ON_OTHER_LIBRARIES
        min_ratio = self._lowest_ratio * (1 - error)
        cap = self._cap or self._setup.memory_bytes
        if cap and estimate.peak_bytes * min_ratio > cap:
            needed = format_size(estimate.peak_bytes)
            return Refusal("oom", f"the dry run needs {needed}, and the limit for tensors is {format_size(cap)}")
        host_limit = self._setup.host_memory_bytes
        if host_limit and estimate.host_peak_bytes * min_ratio > host_limit:
            needed, limit = format_size(estimate.host_peak_bytes), format_size(host_limit)
            return Refusal("host_oom", f"the dry run needs {needed} of host memory, and the limit is {limit}")
        return None

    def _held_most_of_the_host(self, record: Record) -> bool:
        """Otherwise it was something else that filled the host, and the trial says nothing about its candidate."""
        return (record.host_peak_bytes or 0) > (self._setup.host_memory_bytes or 0) / 2
