"""The search: the baseline first, then the advisor's proposals for as long as they are worth their time."""

import math

from autotune.knobs.build import build_trial
from autotune.knobs.space import Space
from autotune.search import lengths
from autotune.search.advisor import Advisor
from autotune.search.prospects import Proposal
from autotune.search.timetable import LATE_SHARE, SPARE, Timetable
from autotune.search.trials import Trials
from autotune.spec.errors import RunFailed
from autotune.spec.record import Record
from autotune.spec.stop import TIME_KEPT, StopCause, StopReason, trials_spent
from autotune.spec.trial import Trial

MAX_TRIALS_UNASKED = 30  # a search with no budget usually converges long before this
# A trial is stopped once it is slower than the best by more than noise explains, and by a tenth at the least.
_MIN_MARGIN = 0.1
_MARGIN_IN_NOISE = 2.5
_URGENT_GAIN = 0.015  # about what the last launches of a close confirmation are worth: 3%, half of the time


class Search:
    """Keeps the runner's slots busy with the advisor's proposals, until the budget or the advisor says stop."""

    def __init__(self, advisor: Advisor, trials: Trials) -> None:
        self._advisor, self._space, self._launches = advisor, advisor.space, advisor.launches
        self._trials, self._budget = trials, trials.budget
        self.timetable = Timetable(advisor, trials.budget)
        self._seconds_kept = 0.0  # for all that follows the search, as of the last proposal
        self._had_ended = _has_ended(self._space, trials.records)
        for record in trials.records:
            self._learn(record)
        trials.listeners.insert(0, self._learn)  # first, so that the time left which is shown knows of the record

    def run(self) -> StopReason:
        """Searches, and gives why it ended."""
        try:
            self._refuse_what_cannot_run()
            return self._search()
        finally:
            self._trials.cancel()
            self._record_ruled_out()

    def trials_left(self) -> float:
        """Counts the trials that may still end. An open-ended search counts its repeats too."""
        budget, launched = self._budget, self._launches.all
        if budget.is_open_ended:
            return MAX_TRIALS_UNASKED - len(launched)
        return (budget.trials or math.inf) - sum(record.purpose == "search" for record in launched)

    def _learn(self, record: Record) -> None:
        if not record.confirms:
            self._advisor.learn(record)

    def _record_ruled_out(self) -> None:
        for proposal, refusal in self._advisor.prospects.ruled_out():
            if self._budget.is_overdue():  # on a slow disk; the next start finds the rest again
                return
            self._trials.skip(self._trial(proposal), refusal.status, refusal.reason)

    def _search(self) -> StopReason:
        reason = self._start_more()
        while self._trials.running:
            if self._trials.collect():
                self._check_workload()
                reason = self._start_more()
            elif self._launches.has_a_challenger and self._budget.seconds_left < self._seconds_kept:
                return TIME_KEPT  # the only challenger is never stopped for this
        self._try_closest_if_nothing_fits()
        assert reason
        self._check_workload(has_no_candidate_left=StopCause.EXHAUSTED in reason.causes and not self._has_run_out)
        return reason

    def _try_closest_if_nothing_fits(self) -> None:
        """That nothing fits is never said on the word of dry runs alone."""
        if self._launches.best or not (self._has_run_out or self._advisor.prospects.has_refused):
            return
        closest = self._advisor.closest()
        if closest:
            self._trials.run(self._trial(closest))

    def _refuse_what_cannot_run(self) -> None:
        space = self._space
        reason = space.why_not(space.baseline)
        baseline = self._advisor.baseline() if reason else None
        if reason and baseline:
            self._trials.skip(self._trial(baseline), "invalid", reason)
        if not space.can_run:
            raise RunFailed(f"None of the configs to search can run: {space.invalid[-1][1]}.")

    def _start_more(self) -> StopReason | None:
        """Fills the free slots. Gives the reason if the search is to end instead."""
        trials = self._trials
        if self._budget.is_open_ended and self._had_ended:
            return StopReason.of(StopCause.ALREADY_ENDED, "it had already finished before this start")
        while trials.running < trials.runner.slots:
            proposal = self._next()
            if isinstance(proposal, StopReason):
                return proposal
            trial = self._trial(proposal)
            if not self._has_time_for(self.timetable.seconds_for(trial), is_urgent=proposal.gain > _URGENT_GAIN):
                return TIME_KEPT
            trials.start(trial)
        if trials.runner.free_cores and self.trials_left() > trials.running:
            self.timetable.has_cores_beside_trials = True
            self._advisor.look_ahead()
        return None

    def _has_time_for(self, seconds: float, is_urgent: bool) -> bool:
        if not self._budget.seconds or not self._launches.best:  # without an answer, no time is better spent
            return True
        self._seconds_kept = self.timetable.seconds_to_finish(at_least=is_urgent)
        # Without a challenger there is nothing to confirm that is worth more than a first one.
        kept = self._seconds_kept if self._launches.has_a_challenger else 0
        return self._budget.seconds_left >= SPARE * kept + seconds

    def _next(self) -> Proposal | StopReason:
        budget, timetable = self._budget, self.timetable
        max_trials = budget.trials or MAX_TRIALS_UNASKED
        left = self.trials_left() - self._trials.running
        if left <= 0:
            return trials_spent(max_trials)
        if not self._has_time_for(0, is_urgent=True):
            return TIME_KEPT
        if baseline := self._advisor.baseline():
            return baseline
        is_last_chance = left == 1 and max_trials > 2 and self._has_run_out and not self._launches.best
        if is_last_chance and (closest := self._advisor.closest()):
            return closest
        return self._advisor.propose(
            may_converge=budget.is_open_ended,
            is_late=left <= (1 - LATE_SHARE) * max_trials or timetable.is_late(),
            may_compile=timetable.can_pay_for_compile(),
            may_repeat=not budget.trials and not self._trials.running,  # `--trials` counts configs
        )

    @property
    def _has_run_out(self) -> bool:
        return any(record.out_of_memory for record in self._launches.all)

    def _trial(self, proposal: Proposal) -> Trial:
        setup, length, best = self._space.setup, lengths.SHORT, self._launches.best
        if best and proposal.purpose == "search" and not self._space.is_baseline(proposal.knobs):
            best_seconds = setup.tokens_per_update / math.exp(self._launches.mean_log_speed(best))
            margin = max(_MIN_MARGIN, _MARGIN_IN_NOISE * self._launches.noise().deviation)
            length = length.model_copy(update={"best_seconds": best_seconds, "margin": margin})
        trial = build_trial(setup, proposal.knobs, length, proposal.purpose, proposal.estimate)
        like, slowdown = self.timetable.most_like(trial)
        return lengths.with_short_warm_up(trial, like, slowdown) if like else trial

    def _check_workload(self, has_no_candidate_left: bool = False) -> None:
        """Ends the run where the crashes are not the configs' doing."""
        crash = self._advisor.prospects.crashes.of_the_workload(has_no_candidate_left)
        if crash:
            raise RunFailed(f"The workload is broken whatever the config: {crash.reason} (see {crash.log})")


def _has_ended(space: Space, records: list[Record]) -> bool:
    """Tells whether a confirmation has begun, and the search has since lost the record of no one in it."""
    searched = {space.identity(record.knobs) for record in records if record.purpose == "search" and record.finished}
    later = [record for record in records if record.confirms]
    in_confirmation = {space.identity(record.knobs) for record in later if not record.is_reference}
    return bool(in_confirmation) and in_confirmation <= searched
