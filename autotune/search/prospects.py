"""The candidates that dry runs have seen, and which of them are still worth a trial."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from autotune.knobs.build import build_config
from autotune.knobs.families.compile import COMPILE
from autotune.knobs.space import Identity, Space
from autotune.search.crashes import Crashes
from autotune.search.explorer import Explorer
from autotune.search.gate import Gate, Refusal
from autotune.search.screening import Estimating
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.optimizer_config import ops_needed
from autotune.spec.record import Purpose, Record
from autotune.spec.setup import Setup


class Proposal(NamedTuple):
    """A candidate for a trial, with its dry run if it has had one."""

    knobs: Candidate
    estimate: Estimate | None
    purpose: Purpose = "search"
    gain: float = 0.0  # in log speed, where the sampler expects one


class Prospects:
    """Keeps track of what has run, what cannot fit or run, and what is open. Every sampler is held to it."""

    def __init__(
        self,
        space: Space,
        estimating: Estimating,
        cores: Callable[[], int],
        check: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        """`cores` is how many dry runs may go on now. `check` may raise to end a walk through the space."""
        self.space, self.cores, self.check = space, cores, check
        self.gate = Gate(space.setup)
        self.crashes = Crashes(space)
        self.explorer = Explorer(space, self._timed_dry_run, self.gate.load, cores, check)
        self._estimating, self._clock = estimating, clock
        self._dry_run_durations: list[float] = []
        self.has_looked_round = False  # by the explorer's first pass
        self._taken: set[Identity] = set()  # launched, or recorded as ruled out
        self._broken_ops: set[str] = set()
        self._work_done: set[object] = set()
        self._open: dict[Identity, Estimate] = {}  # dry-run, and still worth a trial
        self._refused: dict[Identity, Estimate] = {}  # dry-run, and too large
        self._sorted = 0  # how many of the explorer's findings have been put in one of the two

    @property
    def taken(self) -> int:
        """The number of candidates that have been launched or ruled out."""
        return len(self._taken)

    @property
    def dry_run_seconds(self) -> float:
        """The usual time of a dry run. Many are answered from memory, so this is more than their median."""
        durations = sorted(self._dry_run_durations or [0])
        return durations[len(durations) * 3 // 4]

    @property
    def has_refused(self) -> bool:
        """Whether a dry run has shown some candidate to be too large."""
        self._sort_findings()
        return bool(self._refused)

    @property
    def is_blind(self) -> bool:
        """Whether this job cannot be dry-run at all."""
        return self.has_looked_round and not self.explorer.found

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
        self.gate.learn(record)
        self.crashes.learn(record)
        if record.estimate and may_win(record, self.space):
            self._work_done.add(work_of(record.estimate, self.space))

    def look_round(self) -> None:
        """Makes the explorer's first pass, unless that has been made."""
        if not self.has_looked_round:
            self.explorer.first_pass(extrapolates=True)
            self.has_looked_round = True

    def is_new(self, candidate: Candidate) -> bool:
        """Tells whether a candidate has not been taken, and is not known to need a broken op or to crash."""
        if self._broken_ops:
            needed = ops_needed(build_config(self.space.setup, candidate), candidate) + COMPILE.ops_needed(candidate)
            if self._broken_ops.intersection(needed):
                return False
        return self.space.identity(candidate) not in self._taken and self.crashes.chance(candidate) > 0

    def take(self, candidate: Candidate, estimate: Estimate | None = None) -> Proposal:
        """Marks a candidate as launched, and gives it with its dry run, unless another `estimate` stands for that."""
        self._taken.add(self.space.identity(candidate))
        return Proposal(candidate, estimate or self.estimate(candidate))

    def take_if_new(self, candidate: Candidate) -> Proposal | None:
        """Takes a candidate, unless it is not new."""
        return self.take(candidate) if self.is_new(candidate) else None

    def estimate(self, candidate: Candidate) -> Estimate | None:
        """Gives a candidate's dry run, by a new one if a core is free."""
        may_look = not self.is_blind and (self.cores() or self.explorer.knows(candidate))
        estimate = self.explorer.look(candidate) if may_look else None
        # The dry run may have been of another candidate with the same identity.
        return estimate.model_copy(update={"knobs": candidate}) if estimate else None

    def open(self) -> list[Estimate]:
        """Gives the findings that may fit, and have something new to show."""
        self._sort_findings()
        if not self._open or not self.gate.is_trusting:
            self._reopen_refused()
        # What is suspected of crashing stays, because a later trial may clear it.
        return [estimate for estimate in self._open.values() if self.is_new(estimate.knobs)]

    def chance(self, estimate: Estimate) -> float:
        """Gives a rough chance that a candidate trains."""
        return self.gate.chance(estimate) * self.crashes.chance(estimate.knobs)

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

    def _timed_dry_run(self, setup: Setup, knobs: Candidate) -> Estimate | NoEstimate:
        started = self._clock()
        estimate = self._estimating(setup, knobs)
        self._dry_run_durations.append(self._clock() - started)
        return estimate

    def _sort_findings(self) -> None:
        """Opens the explorer's new findings, and closes those that are too large or have nothing new to show."""
        self._open.update(itertools.islice(self.explorer.found.items(), self._sorted, None))
        self._sorted = len(self.explorer.found)
        for identity, estimate in list(self._open.items()):
            if self.gate.refusal(estimate):
                self._refused[identity] = self._open.pop(identity)
            elif identity in self._taken or work_of(estimate, self.space) in self._work_done:
                del self._open[identity]

    def _reopen_refused(self) -> None:
        """Measured peaks may have widened the gate since these were refused."""
        for identity, estimate in list(self._refused.items()):
            if not self.gate.refusal(estimate):
                self._open[identity] = self._refused.pop(identity)
        self._sort_findings()


def may_win(record: Record, space: Space) -> bool:
    """Tells whether a trial trained, and its config may be the answer."""
    return record.speed > 0 and space.obeys_pins(record.knobs)


def work_of(estimate: Estimate, space: Space) -> object:
    """Gives something that is equal for candidates which do the same work, so that one trial serves them all."""
    knobs = space.completed(estimate.knobs)
    # On a GPU, the same work in another order can take another time.
    seconds = None if space.setup.on_cpu or estimate.is_rough else f"{estimate.step_seconds:.2e}"
    return estimate.work, seconds, *(knob.unseen_work(knobs) for knob in space.knobs)
