"""Chooses the next trial: of the candidates that dry runs have seen, the one with the most to gain."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from autotune.search import study
from autotune.search.gate import Gate
from autotune.search.scout import Estimating, Scout
from autotune.search.speed_model import SpeedModel, expected_gain
from autotune.spec.data import Candidate
from autotune.spec.ds_config import build_config
from autotune.spec.estimate import Estimate
from autotune.spec.optimizer_block import ops_needed
from autotune.spec.optimizers import algorithm_of
from autotune.spec.record import Record
from autotune.spec.rules import why_not_together
from autotune.spec.space import Identity, Space

_FIRST_WAVES = 6  # of dry runs before the first proposal, for as long as they find something faster
# Before giving up. If not even the leanest configs fit, there is little left to find.
_FRUITLESS_WAVES, _FRUITLESS_WAVES_IF_NOTHING_FITS = 12, 1
_MOST_OPEN = 100
_LEAST_TRIALS, _FAVOURITES = 5, 3
_WORTH_A_TRIAL = 0.01  # an expected gain in speed
_WORTH_OF_NOISE = 0.25  # a gain far below the noise could not be confirmed
_UNSEEN_BY_DRY_RUNS = ("compile", "attention", "overlap_comm", "offload_optimizer", "offload_param")


class Proposal(NamedTuple):
    knobs: Candidate
    estimate: Estimate | None


class Advisor:
    def __init__(
        self, space: Space, estimating: Estimating, cores: Callable[[], int], earlier: list[Record] | None = None
    ) -> None:
        """`cores` is how many dry runs may go on now. `earlier` are a similar job's trials, fastest first."""
        self.space, self._cores = space, cores
        self.gate = Gate(space.setup)
        self.scout = Scout(space, estimating, self.gate.load, cores)
        self._earlier = earlier or []
        self._records: list[Record] = []  # of launched trials
        self._best: Record | None = None
        self._taken: set[Identity] = set()  # launched, or recorded as ruled out
        self._broken_ops: set[str] = set()
        self._work_done: set[object] = set()
        self._open: dict[Identity, Estimate] = {}
        self._refused: dict[Identity, Estimate] = {}
        self._sorted = 0  # how many of the scout's findings are in one of the two
        self._had_first_pass = self._tried_compile = False
        self.model = SpeedModel(self._earlier)

    @classmethod
    def idle(cls, space: Space) -> "Advisor":
        """One that makes no dry run, for concluding from records alone."""
        return cls(space, lambda *_: "it was stopped", lambda: 0)

    def learn(self, record: Record) -> None:
        identity = self.space.identity(record.knobs)
        if not record.finished:
            self._taken.discard(identity)
            return
        self._taken.add(identity)
        if record.estimate:
            self.scout.found.setdefault(identity, record.estimate)
        if not record.launched:
            if record.status == "invalid" and not why_not_together(record.knobs, self.space.setup):
                self._broken_ops |= {op for op in self._ops_of(record.knobs) if op in str(record.reason)}
            return
        self._records.append(record)
        self.gate.learn(record)
        self._tried_compile |= record.knobs != self.space.baseline and bool(record.knobs["compile"])
        if record.tokens_per_s and self.space.obeys_pins(record.knobs):
            self._work_done.add(_work_of(record.estimate))
            if not self._best or record.tokens_per_s > (self._best.tokens_per_s or 0):
                self._best = record

    def baseline(self) -> Proposal | None:
        return self._take(self.space.baseline) if self._is_new(self.space.baseline) else None

    def propose(self, may_converge: bool, is_late: bool) -> Proposal | str:
        """The next trial, or why there is none. Late in the budget, compile gets its turn."""
        self.model = SpeedModel(self._earlier + self._records)
        self._explore()
        if not self.scout.found:
            return self._propose_blind()
        if warm := self._earlier_winner():
            return warm
        choice, gain = self._most_promising()
        for _ in range(_FRUITLESS_WAVES if self._best else _FRUITLESS_WAVES_IF_NOTHING_FITS):
            if choice or not self._refine():
                break
            choice, gain = self._most_promising()
        enough = max(_WORTH_A_TRIAL, _WORTH_OF_NOISE * self.model.noise)
        is_settled = gain < enough and (not choice or len(self._records) >= _LEAST_TRIALS)
        if (is_settled or is_late) and (compiled := self._best_compiled()):
            return compiled
        if is_settled and (unseen := self._without_a_dry_run()):
            return unseen
        if not choice:
            return "no candidate was left that should fit and does different work"
        if is_settled and may_converge:
            if favourite := self._dry_runs_favourite():
                return favourite
            return f"more trials were unlikely to pay: the best one left was expected to gain {gain:.1%}"
        return self._take(choice.knobs)

    @property
    def has_refused(self) -> bool:
        return bool(self._refused)

    def closest(self) -> Proposal | None:
        """The candidate that needs the least memory, unless it has been launched."""
        if self.space.setup.memory_bytes and not self._had_first_pass:
            self._explore()
        eligible = [estimate for estimate in self.scout.found.values() if self.space.obeys_pins(estimate.knobs)]
        smallest = min(eligible, key=self.gate.load, default=None)
        launched = {self.space.identity(record.knobs) for record in self._records}
        return self._take(smallest.knobs) if smallest and self.space.identity(smallest.knobs) not in launched else None

    def ruled_out(self) -> list[tuple[Proposal, str, str]]:
        """What was never launched because it cannot fit or cannot run, with its status and the reason."""
        self._sort_findings()
        refusals = [(e, self.gate.refusal(e)) for i, e in self._refused.items() if i not in self._taken]
        invalid = [found for i, found in self.scout.invalid.items() if i not in self._taken]
        return [(Proposal(e.knobs, e), *refusal) for e, refusal in refusals if refusal] + [
            (Proposal(knobs, None), "invalid", reason) for knobs, reason in invalid
        ]

    def _is_new(self, candidate: Candidate) -> bool:
        is_broken = self._broken_ops and self._broken_ops.intersection(self._ops_of(candidate))
        return not is_broken and self.space.identity(candidate) not in self._taken

    def _ops_of(self, candidate: Candidate) -> list[str]:
        return ops_needed(build_config(self.space.setup, candidate), candidate)

    def _take(self, candidate: Candidate) -> Proposal:
        self._taken.add(self.space.identity(candidate))
        is_blind = self._had_first_pass and not self.scout.found
        may_look = not is_blind and (self._cores() or self.scout.knows(candidate))
        estimate = self.scout.look(candidate) if may_look else None
        return Proposal(candidate, estimate and estimate.model_copy(update={"knobs": candidate}))

    def _explore(self) -> None:
        if not self._cores():
            return
        if self._had_first_pass:
            if self.scout.found and len(self._open) < _MOST_OPEN:
                self._refine()
            return
        self.scout.first_pass()
        self.scout.look_at(self.space.nearest(record.knobs) for record in self._earlier[:3])
        self._had_first_pass = True
        fastest = math.inf
        for _ in range(_FIRST_WAVES):
            fitting = [estimate for estimate in self.scout.found.values() if self.gate.load(estimate) <= 1]
            before, fastest = fastest, min(self.model.log_seconds(fitting), default=math.inf)
            if fastest >= before or not self._refine():
                break

    def _refine(self) -> bool:
        if not self._cores():
            return False
        # Compiling takes minutes, so other knobs are tried with it only once it has won.
        values = self.space.values["compile"]
        compiles = self._best.knobs["compile"] if self._best and self._tried_compile else values[0]
        compiles = compiles if compiles in values else values[0]
        return self.scout.refine(
            lambda estimates: (-self.model.log_seconds(estimates)).tolist(),
            max(4, min(16, self._cores())),
            lambda knobs: knobs["compile"] == compiles and self._is_new(knobs),
        )

    def _sort_findings(self) -> None:
        self._open |= itertools.islice(self.scout.found.items(), self._sorted, None)
        self._sorted = len(self.scout.found)
        for identity, estimate in list(self._open.items()):
            if self.gate.refusal(estimate):
                self._refused[identity] = self._open.pop(identity)
            elif not self._is_new(estimate.knobs) or _work_of(estimate) in self._work_done:
                del self._open[identity]

    def _most_promising(self) -> tuple[Estimate | None, float]:
        self._sort_findings()
        if not self._open:  # measured peaks may have widened the gate since
            self._open = {i: self._refused.pop(i) for i, e in list(self._refused.items()) if not self.gate.refusal(e)}
            self._sort_findings()
        if not (estimates := list(self._open.values())):
            return None, 0.0
        trained = [
            r.estimate for r in self._records if r.tokens_per_s and r.estimate and self.space.obeys_pins(r.knobs)
        ]
        if trained:
            trained = trained[-_MOST_OPEN:] + ([self._best.estimate] if self._best and self._best.estimate else [])
            leader = trained[int(self.model.log_seconds(trained).argmin())]
            gains = list(map(expected_gain, *self.model.gains(estimates, leader)))
        else:  # anything that trains is a gain
            seconds = self.model.log_seconds(estimates)
            gains = [math.exp(seconds.min() - value) for value in seconds]
        scores = [gain * self.gate.chance(estimate) for gain, estimate in zip(gains, estimates, strict=True)]
        choice = estimates[scores.index(max(scores))]
        twins = [estimate for estimate in estimates if _work_of(estimate) == _work_of(choice)]
        return min(twins, key=lambda estimate: estimate.peak_bytes), max(scores)

    def _dry_runs_favourite(self) -> Proposal | None:
        """A few noisy trials can teach wrong weights, so the fastest by the uncorrected predictions get a trial too."""
        trained = [record.estimate for record in self._records if record.estimate and record.tokens_per_s]
        likely = [estimate for estimate in self._open.values() if self.gate.chance(estimate) > 0.5]
        favourites = sorted(trained + likely, key=lambda estimate: estimate.step_seconds)[:_FAVOURITES]
        return next((self._take(estimate.knobs) for estimate in favourites if self._is_new(estimate.knobs)), None)

    def _earlier_winner(self) -> Proposal | None:
        knobs = self.space.nearest(self._earlier[0].knobs) if self._earlier else None
        estimate = self.scout.found.get(self.space.identity(knobs)) if knobs else None
        return (
            self._take(knobs) if knobs and estimate and self._is_new(knobs) and self.gate.load(estimate) <= 1 else None
        )

    def _best_compiled(self) -> Proposal | None:
        if self._tried_compile or not self._best or True not in self.space.values["compile"]:
            return None
        knobs = self.space.nearest(self._best.knobs | {"compile": True})
        self._tried_compile = True
        return self._take(knobs) if self._is_new(knobs) else None

    def _without_a_dry_run(self) -> Proposal | None:
        """A failed dry run never rejects a candidate: a trial decides."""
        failed = (knobs for knobs, _ in self.scout.failed.values())
        knobs = next((knobs for knobs in failed if self._is_new(knobs)), None)
        return self._take(knobs) if knobs else None

    def _propose_blind(self) -> Proposal | str:
        """Where no dry run can be made, Optuna steers by the trials alone."""
        seen = [study.observation_of(record) for record in self._records]
        seed = self.space.setup.seed * 100_003 + len(self._taken)
        setup = self.space.setup
        knobs = study.propose(self.space, seen, lambda c: self._is_new(c) and not why_not_together(c, setup), seed)
        return self._take(knobs) if knobs else "every candidate had been tried"


def _work_of(estimate: Estimate | None) -> object:
    """Equal for candidates that do the same work, and so count as one."""
    if not estimate:
        return None
    knobs = estimate.knobs
    return estimate.work, algorithm_of(knobs.get("optimizer")), *(knobs.get(name) for name in _UNSEEN_BY_DRY_RUNS)
