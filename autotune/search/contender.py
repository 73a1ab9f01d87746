"""A candidate that trained in the search, with the launches that came after its trial."""

import math
import statistics
from dataclasses import dataclass, field

from autotune.search import same_model
from autotune.search.noise import log_speeds
from autotune.spec.data import Config
from autotune.spec.record import Record, Status


@dataclass(eq=False)
class Contender:
    """A candidate that trained in the search, with the launches that came after its trial."""

    found: Record  # its trial in the search
    later: list[Record] = field(default_factory=list)  # its other launches that were timed
    fresh: list[Record] = field(default_factory=list)  # those of them that came after the search had chosen
    checks: list[Record] = field(default_factory=list)  # its same-model checks, of which one is usually enough
    mishaps: list[Record] = field(default_factory=list)  # launches that failed, and did not put it out
    out: Record | None = None  # its search record, amended with what put it out

    @property
    def launches(self) -> list[Record]:
        """All of its launches that were timed."""
        return [self.found, *self.later]

    @property
    def log_speed(self) -> float:
        """The mean over the confirming runs, or over the search's launches while there are none."""
        return statistics.fmean(log_speeds(self.fresh or self.launches))

    @property
    def mean_of_all(self) -> float:
        """The mean log speed over all of its launches, with its luck in the search."""
        return statistics.fmean(log_speeds(self.launches))

    @property
    def update_rule(self) -> object:
        """Only contenders for which this is equal can be expected to have the same losses."""
        return same_model.update_rule(self.found.knobs)

    @property
    def is_confirmed(self) -> bool:
        """Whether it has run again at the real accumulation count."""
        return any(run.purpose == "confirm" and not run.extrapolated for run in self.later)

    @property
    def had_its_fit_tested(self) -> bool:
        """Whether it has run again with as many micro steps as could be afforded."""
        return self.is_confirmed or any(run.tests_the_fit for run in self.later)

    @property
    def is_in_doubt(self) -> bool:
        """Whether it has run out of memory within a check, and has not trained since."""
        last = self.launches[-1].number
        return any(mishap.out_of_memory and mishap.number > last for mishap in self.mishaps)

    @property
    def fit_shown_at(self) -> int | None:
        """The most micro steps of an update with which it has run. Records of release 0.1.0 do not tell."""
        return max(run.accumulation_run or 0 for run in self.launches) or None

    def summary(self) -> Record:
        """Gives the search record, or else the fullest of its longest launches with the mean speed."""
        if self.out or not self.later:
            return self.out or self.found
        fullest = max(self.later, key=lambda run: (not run.extrapolated, run.tests_the_fit, run.peak_bytes or 0))
        changes = {"number": self.found.number, "estimate": self.found.estimate}
        return fullest.model_copy(update=changes | {"tokens_per_s": math.exp(self.log_speed)})

    def put_out(self, by: Record, status: Status, reason: str | None) -> None:
        """Records that a later trial showed that it cannot win."""
        changes: Config = {"status": status, "reason": f"in trial {by.number}, {reason}", "log": by.log}
        if by.out_of_memory:  # it needed at least this much
            changes["peak_bytes"] = max(by.peak_bytes or 0, self.found.peak_bytes or 0)
            changes["host_peak_bytes"] = max(by.host_peak_bytes or 0, self.found.host_peak_bytes or 0)
            changes["peak_phase"] = by.peak_phase
        self.out = self.found.model_copy(update=changes)

    def take_in_failure(self, record: Record) -> None:
        """Puts it out, unless the failure may be a passing fault or the doing of a check within the launch."""
        has_crashed_before = any(mishap.has_crashed for mishap in self.mishaps)
        may_pass = record.has_crashed and not has_crashed_before
        may_be_the_checks = record.out_of_memory and (record.updates_done or 0) < (record.checked_updates or 0)
        if may_pass or may_be_the_checks:
            self.mishaps.append(record)
        else:
            self.put_out(record, record.status, record.reason)
