"""Chooses the next trial: of the candidates that dry runs have seen, the one with the most to gain."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from autotune.knobs.build import build_config
from autotune.knobs.families.allocator import EXPANDABLE_SEGMENTS
from autotune.knobs.families.compile import COMPILE
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.space import Identity, Space
from autotune.search import study
from autotune.search.explorer import Explorer
from autotune.search.gate import Gate, Refusal
from autotune.search.screening import Estimating
from autotune.search.speed_model import SpeedModel, expected_gain
from autotune.spec.data import Candidate, Value
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.optimizer_config import ops_needed
from autotune.spec.record import Record
from autotune.spec.stop import StopCause, StopReason

_FIRST_WAVES = 6  # of dry runs before the first proposal, for as long as they find something faster
_MIN_WAVE, _MAX_WAVE = 4, 16  # a wave fills the cores, but a large one would follow leaders that are out of date
_FRUITLESS_WAVES = 12  # before the search gives up
_FRUITLESS_WAVES_IF_NOTHING_FITS = 1  # if not even the leanest configs fit, there is little left to find
_MAX_OPEN = 100  # candidates waiting for a trial; beyond this, more dry runs only slow each proposal down
_MIN_TRIALS = 5  # before the speed model is trusted to say that nothing is left to gain
_FAVOURITES = 3  # as many as can be finalists
_EARLIER_LEADERS = 3  # of a warm start, which are dry-run for this job
_WORTH_A_TRIAL = 0.01  # an expected gain in speed that a user would notice at all
_WORTH_OF_NOISE = 0.25  # a gain far below the noise could not be confirmed


class Proposal(NamedTuple):
    """A candidate for a trial, with its dry run if it has had one."""

    knobs: Candidate
    estimate: Estimate | None


class Advisor:
    """Learns from each trial, has more candidates dry-run, and proposes the next trial."""

    def __init__(
        self,
        space: Space,
        estimating: Estimating,
        cores: Callable[[], int],
        earlier: list[Record] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`cores` is how many dry runs may go on now. `earlier` are a similar job's trials, fastest first.

        `check` is called while the space is gone through, and may raise to end that.
        """
        self.space, self._cores = space, cores
        self.gate = Gate(space.setup)
        self.explorer = Explorer(space, estimating, self.gate.load, cores, check)
        self._check = check
        self._earlier = earlier or []
        self._records: list[Record] = []  # of launched trials
        self._best: Record | None = None
        self._taken: set[Identity] = set()  # launched, or recorded as ruled out
        self._broken_ops: set[str] = set()
        self._work_done: set[object] = set()
        self._open: dict[Identity, Estimate] = {}  # dry-run, and still worth a trial
        self._refused: dict[Identity, Estimate] = {}  # dry-run, and too large
        self._sorted = 0  # how many of the explorer's findings have been put in one of the two
        self._had_first_pass = False
        self._tried_compiles: set[Value] = set()
        self._ran_out: list[Estimate] = []  # of the trials that ran out of device memory
        self.model = SpeedModel(space, self._earlier)

    @classmethod
    def idle(cls, space: Space) -> "Advisor":
        """Makes an advisor that makes no dry run, for concluding from records alone."""
        return cls(space, lambda *_: NoEstimate("it was stopped"), lambda: 0)

    def learn(self, record: Record) -> None:
        """Takes in the record of a search trial, launched or not."""
        identity = self.space.identity(record.knobs)
        if not record.finished:
            self._taken.discard(identity)
            return
        self._taken.add(identity)
        if record.estimate:
            self.explorer.found.setdefault(identity, record.estimate)
        if record.broken_op:
            self._broken_ops.add(record.broken_op)
        if not record.launched:
            return
        self._records.append(record)
        self.gate.learn(record)
        if COMPILE.is_on(record.knobs) and not self.space.is_baseline(record.knobs):
            self._tried_compiles.add(COMPILE.effect(record.knobs[COMPILE.name], self.space.setup))
        if record.status == "oom" and record.estimate:
            self._ran_out.append(record.estimate.model_copy(update={"knobs": record.knobs}))
        if self._may_win(record):
            if record.estimate:
                self._work_done.add(work_of(record.estimate, self.space))
            if not self._best or record.speed > self._best.speed:
                self._best = record

    def baseline(self) -> Proposal | None:
        """Proposes the baseline, unless it has had its trial."""
        return self._take_if_new(self.space.baseline)

    def propose(self, may_converge: bool, is_late: bool) -> Proposal | StopReason:
        """Gives the next trial, or why there is none. Late in the budget, compile gets its turn."""
        self.model = SpeedModel(self.space, self._earlier + self._records)
        if again := self._again_with_expandable_segments():
            return again
        self._explore()
        if not self.explorer.found:
            return self._propose_blind()
        if warm := self._earlier_winner():
            return warm
        choice, gain = self._most_promising_after_refining()
        worthwhile_gain = max(_WORTH_A_TRIAL, _WORTH_OF_NOISE * self.model.noise)
        is_settled = gain < worthwhile_gain and (not choice or len(self._records) >= _MIN_TRIALS)
        if (is_settled or is_late) and (compiled := self._best_compiled()):
            return compiled
        if is_settled and (unseen := self._without_a_dry_run()):
            return unseen
        if not choice:
            return StopReason.of(StopCause.EXHAUSTED, "no candidate was left that should fit and does different work")
        if is_settled and may_converge:
            text = f"more trials were unlikely to pay: the best one left was expected to gain {gain:.1%}"
            return self._dry_runs_favourite() or StopReason.of(StopCause.CONVERGED, text)
        return self._take(choice.knobs)

    @property
    def has_refused(self) -> bool:
        """Whether a dry run has shown some candidate to be too large."""
        return bool(self._refused)

    def closest(self) -> Proposal | None:
        """Proposes the candidate that needs the least memory, unless it has been launched."""
        if self.space.setup.memory_bytes and not self._had_first_pass:
            self._explore()
        eligible = [estimate for estimate in self.explorer.found.values() if self.space.obeys_pins(estimate.knobs)]
        if not eligible:
            return None
        smallest = min(eligible, key=self.gate.load)
        launched = {self.space.identity(record.knobs) for record in self._records}
        return None if self.space.identity(smallest.knobs) in launched else self._take(smallest.knobs)

    def ruled_out(self) -> list[tuple[Proposal, Refusal]]:
        """Gives what was never launched because it cannot fit or cannot run."""
        self._sort_findings()
        found = []
        for identity, estimate in self._refused.items():
            refusal = self.gate.refusal(estimate)
            if refusal and identity not in self._taken:
                found.append((Proposal(estimate.knobs, estimate), refusal))
        for identity, (knobs, reason) in self.explorer.invalid.items():
            if identity not in self._taken:
                found.append((Proposal(knobs, None), Refusal("invalid", reason)))
        return found

    def _may_win(self, record: Record) -> bool:
        return record.speed > 0 and self.space.obeys_pins(record.knobs)

    def _is_new(self, candidate: Candidate) -> bool:
        if self._broken_ops:
            needed = ops_needed(build_config(self.space.setup, candidate), candidate) + COMPILE.ops_needed(candidate)
            if self._broken_ops.intersection(needed):
                return False
        return self.space.identity(candidate) not in self._taken

    def _take(self, candidate: Candidate) -> Proposal:
        self._taken.add(self.space.identity(candidate))
        is_blind = self._had_first_pass and not self.explorer.found
        may_look = not is_blind and (self._cores() or self.explorer.knows(candidate))
        estimate = self.explorer.look(candidate) if may_look else None
        if not estimate:
            return Proposal(candidate, None)
        # The dry run may have been of another candidate with the same identity.
        return Proposal(candidate, estimate.model_copy(update={"knobs": candidate}))

    def _take_if_new(self, candidate: Candidate) -> Proposal | None:
        return self._take(candidate) if self._is_new(candidate) else None

    def _explore(self) -> None:
        if not self._cores():
            return
        if not self._had_first_pass:
            self._explore_at_first()
        elif self.explorer.found and len(self._open) < _MAX_OPEN:
            self._refine()

    def _explore_at_first(self) -> None:
        self.explorer.first_pass()
        self.explorer.look_at(self._in_this_space(record) for record in self._earlier[:_EARLIER_LEADERS])
        self._had_first_pass = True
        fastest_before = math.inf
        for _ in range(_FIRST_WAVES):
            fitting = [estimate for estimate in self.explorer.found.values() if self.gate.load(estimate) <= 1]
            fastest = min(self.model.log_seconds(fitting), default=math.inf)
            if fastest >= fastest_before or not self._refine():
                return
            fastest_before = fastest

    def _refine(self) -> bool:
        """Has one more wave of candidates dry-run. False if there are none, or no core is free."""
        if not self._cores():
            return False
        # Compiling takes minutes, so other knobs are tried with it only once it has won.
        values = self.space.values[COMPILE.name]
        compiles = values[0]
        if self._best and self._tried_compiles and self._best.knobs[COMPILE.name] in values:
            compiles = self._best.knobs[COMPILE.name]
        return self.explorer.refine(
            speeds=lambda estimates: (-self.model.log_seconds(estimates)).tolist(),
            count=max(_MIN_WAVE, min(_MAX_WAVE, self._cores())),
            allowed=lambda knobs: knobs[COMPILE.name] == compiles and self._is_new(knobs),
        )

    def _sort_findings(self) -> None:
        """Opens the explorer's new findings, and closes those that are too large or have nothing new to show."""
        self._open.update(itertools.islice(self.explorer.found.items(), self._sorted, None))
        self._sorted = len(self.explorer.found)
        for identity, estimate in list(self._open.items()):
            if self.gate.refusal(estimate):
                self._refused[identity] = self._open.pop(identity)
            elif not self._is_new(estimate.knobs) or work_of(estimate, self.space) in self._work_done:
                del self._open[identity]

    def _reopen_refused(self) -> None:
        """Measured peaks may have widened the gate since these were refused."""
        for identity, estimate in list(self._refused.items()):
            if not self.gate.refusal(estimate):
                self._open[identity] = self._refused.pop(identity)
        self._sort_findings()

    def _most_promising_after_refining(self) -> tuple[Estimate | None, float]:
        choice, gain = self._most_promising()
        for _ in range(_FRUITLESS_WAVES if self._best else _FRUITLESS_WAVES_IF_NOTHING_FITS):
            if choice or not self._refine():
                break
            choice, gain = self._most_promising()
        return choice, gain

    def _most_promising(self) -> tuple[Estimate | None, float]:
        """Gives the open candidate with the highest expected gain, weighted by its chance to fit, and that gain."""
        self._sort_findings()
        if not self._open or not self.gate.is_trusting:
            self._reopen_refused()
        estimates = list(self._open.values())
        if not estimates:
            return None, 0.0
        gains = self._expected_gains(estimates)
        scores = [gain * self.gate.chance(estimate) for gain, estimate in zip(gains, estimates, strict=True)]
        work = work_of(estimates[scores.index(max(scores))], self.space)
        equally_fast = [estimate for estimate in estimates if work_of(estimate, self.space) == work]
        return min(equally_fast, key=lambda estimate: estimate.peak_bytes), max(scores)

    def _expected_gains(self, estimates: list[Estimate]) -> list[float]:
        trained = [record.estimate for record in self._records if record.estimate and self._may_win(record)]
        if not trained:  # anything that trains is a gain
            log_seconds = self.model.log_seconds(estimates)
            return [math.exp(log_seconds.min() - value) for value in log_seconds]
        trained = trained[-_MAX_OPEN:]
        if self._best and self._best.estimate:
            trained.append(self._best.estimate)
        leader = trained[int(self.model.log_seconds(trained).argmin())]
        means, deviations = self.model.gains(estimates, leader)
        return [expected_gain(mean, deviation) for mean, deviation in zip(means, deviations, strict=True)]

    def _dry_runs_favourite(self) -> Proposal | None:
        """A few noisy trials can teach wrong weights, so the fastest by the uncorrected predictions get a trial too."""
        trained = [record.estimate for record in self._records if record.estimate and record.speed]
        likely_to_fit = [estimate for estimate in self._open.values() if self.gate.chance(estimate) > 0.5]
        for favourite in sorted(trained + likely_to_fit, key=lambda estimate: estimate.step_seconds)[:_FAVOURITES]:
            if self._is_new(favourite.knobs):
                return self._take(favourite.knobs)
        return None

    def _in_this_space(self, earlier: Record) -> Candidate:
        return self.space.nearest(self.space.completed(earlier.knobs))

    def _earlier_winner(self) -> Proposal | None:
        if not self._earlier:
            return None
        knobs = self._in_this_space(self._earlier[0])
        estimate = self.explorer.found.get(self.space.identity(knobs))
        if not estimate or self.gate.load(estimate) > 1:
            return None
        return self._take_if_new(knobs)

    def _best_compiled(self) -> Proposal | None:
        """Gives each way to compile one trial, on the fastest config that allows it."""
        if not self._best:
            return None
        untried = [value for value in self.space.values[COMPILE.name] if value and value not in self._tried_compiles]
        if ZERO_STAGE.of(self._best.knobs) == 3:  # where DeepCompile has much to gain, and plain compile little
            untried.reverse()
        leaders = sorted(filter(self._may_win, self._records), key=lambda record: -record.speed)
        for value in untried:
            compiled = (self._changed(leader.knobs, {COMPILE.name: value}) for leader in leaders)
            knobs = next((knobs for knobs in compiled if knobs[COMPILE.name] == value), None)
            if not knobs:
                continue
            self._tried_compiles.add(value)
            if proposal := self._take_if_new(knobs):
                return proposal
        return None

    def _changed(self, knobs: Candidate, changes: Candidate) -> Candidate:
        """Gives the nearest candidate with these changes. It keeps expandable segments, which a space never draws."""
        kept: Candidate = {EXPANDABLE_SEGMENTS.name: True} if EXPANDABLE_SEGMENTS.is_on(knobs) else {}
        return self.space.nearest(knobs | changes) | kept

    def _again_with_expandable_segments(self) -> Proposal | None:
        """Where the tensors should fit and the memory ran out, the rest may have been lost between them."""
        if True not in self.space.values.get(EXPANDABLE_SEGMENTS.name, []):
            return None
        in_vain = [estimate.peak_bytes for estimate in self._ran_out if EXPANDABLE_SEGMENTS.is_on(estimate.knobs)]
        for estimate in self._ran_out:
            # Compiled code has a peak that no dry run knows.
            is_known_to_fit = self.gate.load(estimate) <= 1 and not COMPILE.is_on(estimate.knobs)
            if not is_known_to_fit or estimate.peak_bytes >= min(in_vain, default=math.inf):
                continue
            knobs = self.space.completed(estimate.knobs) | {EXPANDABLE_SEGMENTS.name: True}
            if self.space.obeys_pins(knobs) and self._is_new(knobs):
                self._taken.add(self.space.identity(knobs))
                return Proposal(knobs, estimate.model_copy(update={"knobs": knobs}))
        return None

    def _without_a_dry_run(self) -> Proposal | None:
        """A failed dry run never rejects a candidate: a trial decides."""
        for knobs, _ in self.explorer.failed.values():
            if self._is_new(knobs):
                return self._take(knobs)
        return None

    def _propose_blind(self) -> Proposal | StopReason:
        """Where no dry run can be made, Optuna steers by the trials alone."""

        def is_new_and_valid(candidate: Candidate) -> bool:
            self._check()  # this may be asked about millions
            return self._is_new(candidate) and not self.space.why_not(candidate)

        seen = [study.observation_of(record) for record in self._records]
        knobs = study.propose(self.space, seen, is_new_and_valid, study.seed_for(self.space, len(self._taken)))
        if not knobs:
            return StopReason.of(StopCause.EXHAUSTED, "every candidate had been tried")
        return self._take(knobs)


def work_of(estimate: Estimate, space: Space) -> object:
    """Gives something that is equal for candidates which do the same work, so that one trial serves them all."""
    knobs = space.completed(estimate.knobs)
    # On a GPU, the same work in another order can take another time.
    seconds = None if space.setup.on_cpu or estimate.is_rough else f"{estimate.step_seconds:.2e}"
    return estimate.work, seconds, *(knob.unseen_work(knobs) for knob in space.knobs)
