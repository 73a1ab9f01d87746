"""Decides from a dry run whether a candidate is worth launching. Measured peaks correct it as the run goes on."""

import math
import statistics
from collections import deque

from autotune.spec import fit
from autotune.spec.estimate import Estimate
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.units import format_size

# How far too high a dry run may be, which is also what the benchmarks hold it to.
_KNOWN_ERROR = {"cpu": 0.01, "cuda": 0.03}
_REMEMBERED = 50


class Gate:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._ratios: deque[float] = deque(maxlen=_REMEMBERED)  # of measured to estimated peak
        self._typical = self._lowest = 1.0
        self._caps: deque[int] = deque(maxlen=_REMEMBERED)
        self._cap: int | None = None
        self._smallest_that_ran_out = math.inf
        self._largest_that_fitted = 0
        self._smallest_that_filled_the_host = math.inf

    def learn(self, record: Record) -> None:
        estimate = record.estimate
        if record.cap_bytes:
            # One reading can be low, beside another process, or high, from a trial that ended before its warm-up did.
            self._caps.append(record.cap_bytes)
            self._cap = statistics.median_high(self._caps)
        if not record.launched or not estimate or estimate.caveat:
            return
        if record.status == "oom":
            self._smallest_that_ran_out = min(self._smallest_that_ran_out, estimate.peak_bytes)
        elif record.status == "host_oom" and 2 * (record.host_peak_bytes or 0) > (self._setup.host_memory_bytes or 0):
            self._smallest_that_filled_the_host = min(self._smallest_that_filled_the_host, estimate.host_peak_bytes)
        elif record.tokens_per_s and record.peak_bytes:
            self._largest_that_fitted = max(self._largest_that_fitted, estimate.peak_bytes)
            self._ratios.append(record.peak_bytes / estimate.peak_bytes)
            self._typical = statistics.median(self._ratios)
            # An estimate that was too low once need not be again, so only evidence of too high ones widens the gate.
            self._lowest = min(1.0, *self._ratios)

    def peak_bytes(self, estimate: Estimate) -> float:
        return estimate.peak_bytes * self._typical

    def load(self, estimate: Estimate) -> float:
        """The share of the tighter limit that the candidate is expected to take."""
        cap = self._cap or fit.room_for_tensors(self._setup)
        return max(self.peak_bytes(estimate) / cap if cap else 0, fit.host_load(estimate, self._setup))

    def chance(self, estimate: Estimate) -> float:
        """Roughly, of fitting. Near the limit it is worth a trial, because the winner usually lives there."""
        if estimate.host_peak_bytes >= self._smallest_that_filled_the_host:
            return 0.05
        if estimate.peak_bytes <= self._largest_that_fitted:
            return 1.0
        if estimate.peak_bytes >= self._smallest_that_ran_out:
            return 0.05
        load = self.load(estimate)
        return 0.1 if load > 1 else 0.6 if load > fit.TIGHT_SHARE and not self._setup.on_cpu else 1.0

    def refusal(self, estimate: Estimate) -> tuple[str, str] | None:
        """The status and the reason, for a candidate that clearly cannot fit."""
        if estimate.caveat:
            return None
        least = self._lowest * (1 - _KNOWN_ERROR[self._setup.hardware.device])
        cap, host = self._cap or self._setup.memory_bytes, self._setup.host_memory_bytes
        if cap and estimate.peak_bytes * least > cap:
            return (
                "oom",
                f"the dry run needs {format_size(estimate.peak_bytes)}, and tensors may take {format_size(cap)}",
            )
        if host and estimate.host_peak_bytes * least > host:
            needed = format_size(estimate.host_peak_bytes)
            return "host_oom", f"the dry run needs {needed} of host memory, and the limit is {format_size(host)}"
        return None
