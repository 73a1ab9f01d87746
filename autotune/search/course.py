"""The course of a run on its devices: the search, the confirmation and the explanation, all within the budget."""

import math
from collections.abc import Callable

from autotune.search.advisor import Advisor
from autotune.search.agreement import disagreement
from autotune.search.confirm import Confirmation
from autotune.search.effects import predictable_alternatives
from autotune.search.loop import Search
from autotune.search.trials import Trials
from autotune.spec.stop import StopCause, StopReason
from autotune.spec.trial import Trial

_NO_TIME_TO_CONFIRM = StopReason.of(StopCause.TIME_UP, "too little time was left to finish confirming")


class Course:
    """Takes a run from its records so far to its end."""

    def __init__(self, advisor: Advisor, trials: Trials, explain: Callable[[], None] = lambda: None) -> None:
        """`explain` makes the last dry runs. It may be called more than once, and should repeat none."""
        self._advisor, self._space = advisor, advisor.space
        self._trials, self._budget = trials, trials.budget
        self._explain = explain
        self._search = Search(advisor, trials)
        self._timetable = self._search.timetable
        self.search_ended: StopReason | None = None
        self._confirming_since = 0.0

    def run(self) -> StopReason:
        """Gives why the search ended. It raises `Stopped` at the deadline, or on a signal."""
        self.search_ended = self._search.run()
        self._confirming_since = self._budget.elapsed
        try:
            while trial := self._next_confirming_trial():
                self._trials.run(trial, meanwhile=self._explain_ahead)
        finally:
            self._trials.cancel()
        is_cut_short = bool(self._wanted())
        if not disagreement(self._trials.records):
            self._explain()
        return self.search_ended.and_then(_NO_TIME_TO_CONFIRM) if is_cut_short else self.search_ended

    def seconds_left(self) -> float | None:
        """Gives a rough figure for all that is still to come, or None while nothing bounds the search."""
        timetable, budget = self._timetable, self._budget
        if self.search_ended:
            urgent = [timetable.seconds_for(trial) for trial in self._wanted()]
            left = sum(urgent)
            if urgent and self._advisor.launches.baseline:  # a duel shows only its next launch
                left = max(left, timetable.seconds_to_confirm() - (budget.elapsed - self._confirming_since))
            left += timetable.seconds_to_explain()
        elif budget.trials:
            rounds = math.ceil(self._search.trials_left() / self._trials.runner.slots)
            left = rounds * timetable.usual_trial_seconds() + timetable.seconds_to_finish()
        else:
            left = math.inf
        left = min(left, budget.seconds_left)
        return left if math.isfinite(left) else None

    def _wanted(self) -> list[Trial]:
        seconds = min(self._timetable.allowance, max(0, self._budget.seconds_left) / 2)
        return Confirmation(self._space, self._trials.records).wanted(seconds)

    def _next_confirming_trial(self) -> Trial | None:
        """Gives the most urgent launch that can end in time."""
        seconds = self._budget.seconds_left - self._timetable.seconds_to_explain()
        return next((trial for trial in self._wanted() if self._timetable.seconds_for(trial) <= seconds), None)

    def _explain_ahead(self, trial: Trial) -> None:
        """Makes the dry runs that would explain this config as the answer, on cores that its launch leaves free."""
        records = self._trials.records
        if not self._trials.runner.free_cores or not trial.length.gathers_weights or disagreement(records):
            return
        if self._advisor.explorer.found:
            self._advisor.explorer.look_at(predictable_alternatives(self._space, trial.knobs, records).values())
        self._explain()
