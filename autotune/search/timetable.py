"""Plans a run backwards from its end: what must be kept for the confirmation and the explanation, and what is free."""

import math
import statistics

from autotune.knobs.families.compile import COMPILE
from autotune.search import lengths
from autotune.search.advisor import Advisor
from autotune.search.budget import Budget
from autotune.search.checks import check_trial
from autotune.search.confirm import BEYOND_DOUBT, USUAL_ALLOWANCE
from autotune.search.wider import MAX_DRY_RUNS
from autotune.spec.data import Candidate
from autotune.spec.record import Record
from autotune.spec.trial import Trial

COMPILE_SECONDS = 180.0  # assumed for a config's first compilation; a toy's took half of that
SPARE = 1.1  # for launches that take longer than predicted
_MOST_FOR_A_FIT = 0.25  # of a deadline's time
LATE_SHARE = 0.6  # of the search's budget: compile is tried by then, so that there is time left to build on it


class Timetable:
    """Predicts the time that the rest of a run needs, from the launches and the dry runs so far."""

    def __init__(self, advisor: Advisor, budget: Budget) -> None:
        self._advisor, self._launches, self._setup = advisor, advisor.launches, advisor.space.setup
        self._budget = budget
        self.has_cores_beside_trials = False

    @property
    def allowance(self) -> float:
        """The seconds for which the test of a fit may train."""
        return _MOST_FOR_A_FIT * self._budget.seconds if self._budget.seconds else USUAL_ALLOWANCE

    def seconds_to_explain(self) -> float:
        """Gives the time for the last dry runs. Beside a trial they cost none, but for the one that may remain."""
        advisor, best = self._advisor, self._launches.best
        if self.has_cores_beside_trials or not best:
            return advisor.prospects.dry_run_seconds
        searched = sum(len(advisor.space.values.get(name, ())) > 1 for name in best.knobs)
        waves = math.ceil(searched / max(1, advisor.prospects.cores()))
        return (waves + MAX_DRY_RUNS) * advisor.prospects.dry_run_seconds

    def seconds_to_confirm(self, at_least: bool = False) -> float:
        """Gives roughly how long the confirmation would take. `at_least` takes its result to be clear at once."""
        leader, baseline = self._launches.best, self._launches.baseline
        if not leader:
            return 0
        setup = self._setup
        seconds = self._seconds_with_a_check(lengths.fit_trial(setup, leader, self.allowance))
        if not baseline:
            return seconds + self._seconds_of_a_check(leader.knobs)  # of another config, as its reference
        again, of_baseline = lengths.timing_trial(setup, leader), lengths.timing_trial(setup, baseline)
        seconds += self.seconds_for(again)
        gain = self._launches.mean_log_speed(leader) - self._launches.mean_log_speed(baseline)
        if gain >= BEYOND_DOUBT * self._launches.noise().deviation:
            return seconds + self._seconds_with_a_check(of_baseline)
        seconds += self._seconds_with_a_check(lengths.fit_trial(setup, baseline, self.allowance))
        return seconds if at_least else seconds + self.seconds_for(of_baseline) + self.seconds_for(again)

    def seconds_to_finish(self, at_least: bool = False) -> float:
        """Gives the time that the search must leave."""
        return self.seconds_to_confirm(at_least) + self.seconds_to_explain()

    def seconds_for(self, trial: Trial) -> float:
        """Predicts a launch's duration. It is 0 while nothing has trained."""
        like, slowdown = self.most_like(trial)
        if not like:
            return 0
        compiles_anew = COMPILE.is_on(trial.knobs) and not COMPILE.is_on(like.knobs)
        return lengths.seconds_for(trial, like, slowdown) + COMPILE_SECONDS * compiles_anew

    def most_like(self, trial: Trial) -> tuple[Record | None, float]:
        """Gives the same config's trial, or else the best, and how many times as long these updates should take."""
        launches = self._launches
        like = launches.trial_of(trial.knobs) or launches.best or launches.baseline
        if like and like.estimate and trial.estimate:
            return like, trial.estimate.step_seconds / like.estimate.step_seconds
        return like, 1.0

    def usual_trial_seconds(self) -> float:
        """Gives the mean duration of the search's launches."""
        return statistics.fmean([record.seconds for record in self._launches.all] or [0])

    def is_late(self) -> bool:
        """Tells whether most of the time for the search has passed."""
        budget = self._budget
        return bool(budget.seconds and budget.elapsed >= LATE_SHARE * (budget.seconds - self.seconds_to_finish()))

    def can_pay_for_compile(self) -> bool:
        """A deadline must leave room to compile and to confirm. With no budget, it may double the search's time."""
        budget = self._budget
        if budget.seconds:
            needed = 2 * COMPILE_SECONDS + self.usual_trial_seconds() + SPARE * self.seconds_to_finish()
            return budget.seconds_left >= needed
        is_asked_for = not self._advisor.space.is_free(COMPILE)
        spent = sum(record.seconds for record in self._launches.all)
        return bool(budget.trials) or is_asked_for or spent >= COMPILE_SECONDS

    def _seconds_with_a_check(self, trial: Trial) -> float:
        together = lengths.with_check(trial) if self._setup.can_check else None
        if together:
            return self.seconds_for(together)
        return self.seconds_for(trial) + self._seconds_of_a_check(trial.knobs)

    def _seconds_of_a_check(self, knobs: Candidate) -> float:
        return self.seconds_for(check_trial(self._setup, knobs)) if self._setup.can_check else 0
