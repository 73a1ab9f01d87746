"""Gives the search its next launch: what the study's sampler draws, or one of the few that every search owes."""

import random
import time
from collections.abc import Callable

from optuna.samplers import BaseSampler

from autotune.knobs.families.compile import COMPILE
from autotune.knobs.space import Space
from autotune.search import study
from autotune.search.follow_ups import FollowUps
from autotune.search.informed import InformedSampler
from autotune.search.launches import Launches
from autotune.search.prospects import Proposal, Prospects
from autotune.search.screening import Estimating
from autotune.search.steering import Steering, sampler_named
from autotune.spec.data import Candidate
from autotune.spec.estimate import NoEstimate
from autotune.spec.record import Record
from autotune.spec.samplers import INFORMED
from autotune.spec.stop import NOTHING_LEFT, SAMPLER_EXHAUSTED, StopReason, converged

_MIN_TRIALS = 4  # before the speed model is trusted to say that nothing is left to gain
_REPEATS_IF_NOISY = 3  # one repeat tells a quiet machine from a noisy one, and not how noisy that is
_MAX_DRAWS = 50  # in a row that need no launch, before a sampler is taken to have nothing new


class Advisor:
    """Tells the study of each launch, and asks it for the next. Dry runs keep any sampler from what cannot fit."""

    def __init__(
        self,
        space: Space,
        estimating: Estimating,
        cores: Callable[[], int],
        earlier: list[Record] | None = None,
        check: Callable[[], None] = lambda: None,
        sampler: object = INFORMED,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`cores` is how many dry runs may go on now. `earlier` are a similar job's trials, fastest first.

        `check` is called while the space is gone through, and may raise to end that. `sampler` is a name or Optuna's.
        """
        self.space = space
        self.prospects = Prospects(space, estimating, cores, check, clock)
        self.gate, self.explorer = self.prospects.gate, self.prospects.explorer
        self.launches = Launches(space)
        self._follow_ups = FollowUps(self.prospects, self.launches, earlier or [])
        self._informed = InformedSampler(self.prospects, earlier or []) if sampler == INFORMED else None
        own = sampler if isinstance(sampler, BaseSampler) else self._informed
        self.steering = Steering(space, own or sampler_named(str(sampler), space.setup.seed))
        self._repeats: list[Record] = []

    @classmethod
    def idle(cls, space: Space) -> "Advisor":
        """Makes an advisor that makes no dry run, for concluding from records alone."""
        return cls(space, lambda *_: NoEstimate("it was stopped"), lambda: 0)

    def learn(self, record: Record) -> None:
        """Takes in the record of a search trial, launched or not, or of a repeat."""
        if record.purpose == "search":
            self.prospects.learn(record)
        elif record.finished:
            self._repeats.append(record)
        if not record.finished:
            return
        if record.launched:
            self.launches.add(record)
        self.steering.tell(record)

    def look_ahead(self) -> None:
        """Makes the dry runs that the next proposal will want, on the cores that are free now."""
        if self._informed and self.prospects.cores():
            self._informed.look_ahead(self.steering.study)

    def baseline(self) -> Proposal | None:
        """Proposes the baseline, unless it has had its trial."""
        return self.prospects.take_if_new(self.space.baseline)

    def closest(self) -> Proposal | None:
        """Proposes the candidate that needs the least memory, unless it has been launched."""
        return self._follow_ups.closest()

    def propose(
        self, may_converge: bool, is_late: bool, may_compile: bool = True, may_repeat: bool = False
    ) -> Proposal | StopReason:
        """Gives the next launch, or why there is none. Late in the budget, compile gets its turn if it may."""
        owed = self._follow_ups.with_expandable_segments() or self._follow_ups.earlier_winner()
        if owed:
            return owed
        if not self._informed:
            compiled = self._follow_ups.compiled() if is_late and may_compile else None
            return compiled or self._drawn(may_compile)
        outlook = self._informed.outlook(self.steering.study, may_converge)
        has_trials_enough = len(self.launches.all) - len(self._repeats) >= _MIN_TRIALS
        is_settled = not outlook.knobs or (outlook.is_settled and has_trials_enough)
        if may_repeat and (repeat := self._repeat(self._informed, is_settled)):
            return repeat
        if may_compile and (is_settled or is_late) and (compiled := self._follow_ups.compiled()):
            return compiled
        if not outlook.knobs:
            return NOTHING_LEFT
        if is_settled and may_converge:
            return converged(outlook.gain)
        drawn = self._drawn(may_compile=True)
        return drawn._replace(gain=outlook.gain) if isinstance(drawn, Proposal) else drawn

    def _drawn(self, may_compile: bool) -> Proposal | StopReason:
        """Asks the study until it draws a candidate that needs a launch."""
        for _ in range(_MAX_DRAWS):
            self.prospects.check()
            if self.steering.is_exhausted:
                return SAMPLER_EXHAUSTED
            knobs = self.steering.ask()
            violation = self._violation(knobs, may_compile)
            if not violation:
                return self.prospects.take(knobs)
            self.steering.answer_without_a_launch(knobs, violation)
        return self._drawn_evenly(may_compile)

    def _drawn_evenly(self, may_compile: bool) -> Proposal | StopReason:
        """TPE keeps returning to points that it has seen, though others are left."""

        def is_unseen(knobs: Candidate) -> bool:
            self.prospects.check()  # this may be asked about millions
            return self._may_run(knobs, may_compile) and not self._is_refused(knobs)

        generator = random.Random(study.seed_for(self.space, self.prospects.taken))
        for _ in range(_MAX_DRAWS):
            knobs = study.any_new(self.space, is_unseen, generator)
            if not knobs:
                break
            if not self._violation(knobs, may_compile):
                return self.prospects.take(knobs)
        return NOTHING_LEFT

    def _violation(self, knobs: Candidate, may_compile: bool) -> float:
        """Gives 0 for a candidate that is worth a launch, and else how far it is from one."""
        if not self._may_run(knobs, may_compile):
            return 1
        estimate = self.prospects.estimate(knobs)
        return max(study.MIN_OVERSHOOT, self.gate.load(estimate) - 1) if estimate and self.gate.refusal(estimate) else 0

    def _may_run(self, knobs: Candidate, may_compile: bool) -> bool:
        is_affordable = may_compile or knobs[COMPILE.name] == self.space.values[COMPILE.name][0]
        return is_affordable and self.prospects.is_new(knobs) and not self.space.why_not(knobs)

    def _is_refused(self, knobs: Candidate) -> bool:
        estimate = self.explorer.found.get(self.space.identity(knobs))
        return bool(estimate and self.gate.refusal(estimate))

    def _repeat(self, sampler: InformedSampler, is_settled: bool) -> Proposal | None:
        """Launches a config again: to learn the noise before the search trusts it, or to tell two leaders apart."""
        best, noise = self.launches.best, self.launches.noise()
        if not best or len(self.launches.all_timed) < 2 or any(not repeat.speed for repeat in self._repeats):
            return None
        again = sampler.doubtful_rival() if noise.degrees_of_freedom else None
        if not again and is_settled and noise.degrees_of_freedom < (1 if noise.is_quiet else _REPEATS_IF_NOISY):
            # The baseline's first repeat also serves the confirmation.
            again = (not noise.degrees_of_freedom and self.launches.baseline) or best
        return Proposal(again.knobs, again.estimate, "repeat") if again else None
