"""The trials that follow from earlier ones, whatever the sampler."""

import math

from autotune.knobs.families.allocator import EXPANDABLE_SEGMENTS
from autotune.knobs.families.compile import COMPILE
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.search.launches import Launches
from autotune.search.prospects import Proposal, Prospects, may_win
from autotune.spec.data import Candidate, Value
from autotune.spec.record import Record


class FollowUps:
    """Each method proposes one kind of trial, or gives None if none of that kind is owed."""

    def __init__(self, prospects: Prospects, launches: Launches, earlier: list[Record]) -> None:
        """`earlier` are a similar job's trials, fastest first."""
        self._prospects, self._space = prospects, prospects.space
        self._launches = launches
        self._earlier = earlier
        self._compiles_proposed: set[Value] = set()

    def earlier_winner(self) -> Proposal | None:
        """Proposes a warm start's winner, moved into this space, if it should fit."""
        if not self._earlier:
            return None
        knobs = self._space.nearest(self._space.completed(self._earlier[0].knobs))
        estimate = self._prospects.estimate(knobs)
        if not estimate or self._prospects.gate.load(estimate) > 1:
            return None
        return self._prospects.take_if_new(knobs)

    def closest(self) -> Proposal | None:
        """Proposes the candidate that needs the least memory, unless it has been launched."""
        prospects = self._prospects
        if self._space.setup.memory_bytes and prospects.cores():
            prospects.look_round()
        eligible = [
            estimate for estimate in prospects.explorer.found.values() if self._space.obeys_pins(estimate.knobs)
        ]
        if not eligible:
            return None
        smallest = min(eligible, key=prospects.gate.load)
        launched = {self._space.identity(record.knobs) for record in self._launches.all}
        return None if self._space.identity(smallest.knobs) in launched else prospects.take(smallest.knobs)

    def compiled(self) -> Proposal | None:
        """Gives each way to compile one trial, on the fastest config that allows it."""
        best = self._launches.best
        if not best:
            return None
        tried = self._launches.compiles_tried | self._compiles_proposed
        untried = [value for value in self._space.values[COMPILE.name] if value and value not in tried]
        if ZERO_STAGE.of(best.knobs) == 3:  # where DeepCompile has much to gain, and plain compile little
            untried.reverse()
        eligible = [record for record in self._launches.all_timed if may_win(record, self._space)]
        leaders = sorted(eligible, key=lambda record: -self._launches.mean_log_speed(record))
        for value in untried:
            compiled = (self._changed(leader.knobs, {COMPILE.name: value}) for leader in leaders)
            knobs = next((knobs for knobs in compiled if knobs[COMPILE.name] == value), None)
            if not knobs:
                continue
            self._compiles_proposed.add(value)
            if proposal := self._prospects.take_if_new(knobs):
                return proposal
        return None

    def with_expandable_segments(self) -> Proposal | None:
        """Where the tensors should fit and the memory ran out, the rest may have been lost between them."""
        space, prospects = self._space, self._prospects
        if True not in space.values.get(EXPANDABLE_SEGMENTS.name, []):
            return None
        ran_out = [(run.knobs, run.estimate) for run in self._launches.all if run.status == "oom" and run.estimate]
        in_vain = [estimate.peak_bytes for knobs, estimate in ran_out if EXPANDABLE_SEGMENTS.is_on(knobs)]
        for before, estimate in ran_out:
            # Compiled code has a peak that no dry run knows.
            is_known_to_fit = prospects.gate.load(estimate) <= 1 and not COMPILE.is_on(before)
            if not is_known_to_fit or estimate.peak_bytes >= min(in_vain, default=math.inf):
                continue
            knobs = space.completed(before) | {EXPANDABLE_SEGMENTS.name: True}
            if space.obeys_pins(knobs) and prospects.is_new(knobs):
                return prospects.take(knobs, estimate.model_copy(update={"knobs": knobs}))
        return None

    def _changed(self, knobs: Candidate, changes: Candidate) -> Candidate:
        """Gives the nearest candidate with these changes. It keeps expandable segments, which a space never draws."""
        kept: Candidate = {EXPANDABLE_SEGMENTS.name: True} if EXPANDABLE_SEGMENTS.is_on(knobs) else {}
        return self._space.nearest(knobs | changes) | kept
