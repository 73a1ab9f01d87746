"""The search: the baseline first, then the advisor's proposals for as long as they are worth their time."""

import math

from autotune.search.advisor import Advisor, Proposal
from autotune.search.confirm import seconds_to_confirm
from autotune.search.trials import Trials
from autotune.spec.errors import RunFailed
from autotune.spec.record import Record
from autotune.spec.rules import why_not_together
from autotune.spec.trial import Trial, TrialLength

MOST_TRIALS_UNASKED = 30
SHORT_ACCUMULATION = 4  # a first micro step, two ordinary ones, and the boundary step
_LEAST_MARGIN, _MARGIN_IN_NOISE = 0.1, 2.5
_LATE_SHARE = 0.6  # of the budget
_MOST_SHARE_FOR_CONFIRMING = 0.5


class Search:
    def __init__(self, advisor: Advisor, trials: Trials) -> None:
        self._advisor, self._space, self._trials, self._budget = advisor, advisor.space, trials, trials.budget
        self._launched = 0
        self._fastest: list[Record] = []  # the baseline and the few that could be finalists
        self._crashed: list[Record] = []
        self._ran_out = self._has_trained = False
        for record in trials.records:
            if record.purpose == "search":
                self._learn(record)

    def run(self) -> str:
        """Returns why the search ended."""
        trials = self._trials
        try:
            self._refuse_what_cannot_run()
            while not (reason := self._start_more()) or trials.running:
                if record := trials.collect():
                    self._learn(record)
                    self._check_workload()
                elif self._fastest and self._budget.seconds_left < self._seconds_kept():
                    return "the rest of the time was needed to confirm"
            lacks_room = self._ran_out or self._advisor.has_refused
            if lacks_room and not self._fastest and (closest := self._advisor.closest()):
                self._learn(trials.run(self._trial(closest)))
            return reason
        finally:
            trials.cancel()
            for proposal, status, reason in self._advisor.ruled_out():
                trials.skip(self._trial(proposal), status, reason)

    def _refuse_what_cannot_run(self) -> None:
        space = self._space
        if (reason := why_not_together(space.baseline, space.setup)) and (baseline := self._advisor.baseline()):
            self._trials.skip(self._trial(baseline), "invalid", reason)
        if not space.can_run:
            raise RunFailed(f"Nothing in this space can run: {space.invalid[-1][1]}.")

    def _start_more(self) -> str | None:
        """Fills the free slots. Gives the reason if the search is to end instead."""
        trials, budget = self._trials, self._budget
        is_open_ended = not budget.trials and not budget.seconds
        most = budget.trials or (MOST_TRIALS_UNASKED if is_open_ended else math.inf)
        if is_open_ended and any(record.purpose != "search" for record in trials.records):
            return "it had already come to its end"
        while trials.running < trials.runner.slots:
            started = self._launched + trials.running
            if started >= most:
                return f"its {most} trials were spent"
            if self._fastest and budget.seconds_left < self._seconds_kept() + self._fastest[0].seconds:
                return "the rest of the time was needed to confirm"
            is_last_chance = started == most - 1 and self._ran_out and not self._fastest
            is_late = started >= _LATE_SHARE * most or budget.elapsed >= _LATE_SHARE * (budget.seconds or math.inf) / 2
            proposal = (
                self._advisor.baseline()
                or (self._advisor.closest() if is_last_chance and started > 1 else None)
                or self._advisor.propose(may_converge=is_open_ended, is_late=is_late)
            )
            if isinstance(proposal, str):
                return proposal
            trials.start(self._trial(proposal))
        return None

    def _trial(self, proposal: Proposal) -> Trial:
        length = TrialLength(most_accumulation=SHORT_ACCUMULATION)
        if self._fastest and proposal.knobs != self._space.baseline:
            best = self._fastest[0]
            margin = max(_LEAST_MARGIN, _MARGIN_IN_NOISE * self._advisor.model.noise)
            seconds = self._space.setup.global_batch * self._space.setup.seq_len / (best.tokens_per_s or 1)
            length = length.model_copy(update={"best_seconds": seconds, "margin": margin})
        return Trial.of(self._space.setup, proposal.knobs, length, estimate=proposal.estimate)

    def _seconds_kept(self) -> float:
        if not self._budget.seconds:
            return 0
        return min(seconds_to_confirm(self._space, self._fastest), _MOST_SHARE_FOR_CONFIRMING * self._budget.seconds)

    def _learn(self, record: Record) -> None:
        self._advisor.learn(record)
        self._launched += record.launched and record.finished
        self._ran_out |= record.out_of_memory
        self._has_trained |= bool(record.tokens_per_s)
        if record.status == "failed" and not self._has_trained:
            self._crashed.append(record)
        if record.tokens_per_s and self._space.obeys_pins(record.knobs):
            ranked = sorted([*self._fastest, record], key=lambda record: -(record.tokens_per_s or 0))
            self._fastest = ranked[:3] + [record for record in ranked[3:] if record.knobs == self._space.baseline]

    def _check_workload(self) -> None:
        crashed = self._crashed
        repeats = len({record.reason for record in crashed}) < len(crashed)
        if (repeats or len(crashed) >= 4) and not self._has_trained:
            raise RunFailed(f"The workload is broken whatever the config: {crashed[-1].reason} (see {crashed[-1].log})")
