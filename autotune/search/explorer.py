"""Explores a space on dry runs."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.families.checkpointing import CHECKPOINTING
from autotune.knobs.families.optimizer import FUSED_TORCH_ADAM, OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.registry import is_optional
from autotune.knobs.space import Identity, Space
from autotune.search import study
from autotune.search.layouts import explore_layout, layouts_to_explore
from autotune.search.screening import Estimating
from autotune.search.starting_points import OFFLOAD_STEPS, lean, leanest_that_fits, moderate
from autotune.spec.data import Candidate, Value
from autotune.spec.estimate import GROW_WITH_THE_BATCH, Estimate, NoEstimate
from autotune.spec.optimizers import ADAMW, algorithm_in
from autotune.spec.parallel import LAYOUT_KNOBS

Item = TypeVar("Item")

ROOMY = 0.5  # of the limit; below it, no memory needs saving
_LEADERS = 3  # whose neighbours are looked at; with fewer, a wave would stay within one stage
_SHARE_OF_NEIGHBOURS = 0.75  # in a wave; the rest is Optuna's, which can leave the leaders' surroundings
_HOPELESS = 1.1  # of the limit; not quite all that counts as activations grows with the micro batch
_SHOWN_TO_OPTUNA = 150  # of the latest findings, so that a wave's cost does not grow with the run


class Explorer:
    """Dry-runs candidates, each at most once, and keeps what it found."""

    def __init__(
        self,
        space: Space,
        estimating: Estimating,
        load: Callable[[Estimate], float],
        cores: Callable[[], int],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`load` is at most 1 for what fits. `cores` is how many dry runs may go on at once.

        `check` is called while the space is gone through, and may raise to end that.
        """
        self.space = space
        self.found: dict[Identity, Estimate] = {}
        self.failed: dict[Identity, tuple[Candidate, str]] = {}  # could not be dry-run, and why
        self.invalid = {space.identity(candidate): (candidate, reason) for candidate, reason in space.invalid}
        self._estimating, self._load, self._cores = estimating, load, cores
        self._check = check

    def knows(self, candidate: Candidate) -> bool:
        """Tells whether the candidate has been looked at."""
        identity = self.space.identity(candidate)
        return identity in self.found or identity in self.failed or identity in self.invalid

    def look(self, candidate: Candidate) -> Estimate | None:
        """Gives the candidate's estimate, by a new dry run if need be, or None if it can have none."""
        identity = self.space.identity(candidate)
        if self.knows(candidate):
            return self.found.get(identity)
        reason = self.space.why_not(candidate)
        if reason:
            self.invalid[identity] = candidate, reason
            return None
        answer = self._estimating(self.space.setup, candidate)
        if isinstance(answer, NoEstimate):
            self.failed[identity] = candidate, answer.reason
            return None
        self.found[identity] = answer
        return answer

    def look_at(self, candidates: Iterable[Candidate]) -> None:
        """Looks at several candidates side by side."""
        distinct = {self.space.identity(candidate): candidate for candidate in candidates}
        self._in_parallel(self.look, distinct.values())

    def first_pass(self, extrapolates: bool = False) -> None:
        """For each stage and each amount of checkpointing, finds the largest micro batch that fits.

        Starting from the lean end finds the few that fit, however thin their slice of the space. If it `extrapolates`,
        it leaves out the micro batches that a smaller one shows to be too large, and where the baseline shows room for
        all of them it starts from the largest.
        """
        stages = [int(stage) for stage in reversed(self.space.values[ZERO_STAGE.name])]
        starts = [(stage, optimizer) for stage in stages for optimizer in self._first_optimizers(stage)]
        baseline = self.found.get(self.space.identity(self.space.baseline))
        if extrapolates and baseline and self._load(self._with_micro_batch(baseline, self._sizes[-1])) < ROOMY:
            self.look_at(self._roomiest(*start) for start in starts)
            starts = [start for start in starts if not self._fits(self._roomiest(*start))]
        self._in_parallel(lambda start: self._explore_stage(*start, extrapolates), starts)
        self._explore_later_knobs()
        self.look_at(self._with_unseen_algorithms())

    def refine(
        self, speeds: Callable[[list[Estimate]], list[float]], count: int, allowed: Callable[[Candidate], bool]
    ) -> bool:
        """Looks at a wave of up to `count` of the leaders' neighbours and Optuna's proposals. False if none is left."""
        wave: dict[Identity, Candidate] = {}

        def is_new(candidate: Candidate) -> bool:
            self._check()  # this may be asked about millions
            if not allowed(candidate) or self.knows(candidate) or self.space.identity(candidate) in wave:
                return False
            return not self.space.why_not(candidate)

        recent = list(self.found.values())[-_SHOWN_TO_OPTUNA:]
        seen = [
            study.Observation(estimate.knobs, speed, violation=self._load(estimate) - 1)
            for estimate, speed in zip(recent, speeds(recent), strict=True)
        ]
        leaders = study.best_first(seen)[:_LEADERS]
        neighbours = (neighbour for leader in leaders for neighbour in self.space.neighbours(leader.knobs))
        for candidate in itertools.islice(filter(is_new, neighbours), math.ceil(_SHARE_OF_NEIGHBOURS * count)):
            wave[self.space.identity(candidate)] = candidate
        while len(wave) < count:
            seed = study.seed_for(self.space, len(self.found) + len(self.failed) + len(wave))
            proposal = study.propose(self.space, seen, is_new, seed)
            if not proposal:
                break
            wave[self.space.identity(proposal)] = proposal
        self.look_at(wave.values())
        return bool(wave)

    def _fits(self, candidate: Candidate) -> bool:
        estimate = self.look(candidate)
        return estimate is not None and self._load(estimate) <= 1

    def _ranked(self) -> list[Estimate]:
        """Gives the findings that fit, fastest first, and then the others, smallest first."""
        return sorted(self.found.values(), key=lambda estimate: (max(1, self._load(estimate)), estimate.step_seconds))

    def _explore_later_knobs(self) -> None:
        """Looks at the layouts, and then at the leader with each other value of the optional knobs."""
        space = self.space
        self._in_parallel(lambda start: explore_layout(space, *start, self._fits), layouts_to_explore(space))
        if not self.found:
            return
        if self._load(self._ranked()[0]) > 1:
            leanest_that_fits(space, self.look)
        leader = self._ranked()[0].knobs
        for name in filter(is_optional, leader):
            if name not in LAYOUT_KNOBS:
                self.look_at(space.nearest(leader | {name: value}) for value in space.choices(name, leader))

    def _first_optimizers(self, stage: int) -> list[Candidate]:
        """Gives the changes that choose the leanest algorithm, and the user's own, whose answer must not be missed."""
        algorithm = algorithm_in(self.space.baseline)
        own: Candidate = {OPTIMIZER.name: FUSED_TORCH_ADAM if algorithm == ADAMW else algorithm}
        if lean(self.space, stage) == lean(self.space, stage, **own):
            return [{}]
        return [{}, own]

    def _with_unseen_algorithms(self) -> Iterator[Candidate]:
        """Gives, for each algorithm that the first pass left out, the fastest finding under which it runs."""
        ranked = self._ranked()
        seen = {algorithm_in(estimate.knobs) for estimate in ranked}
        for algorithm in OPTIMIZER.algorithms(self.space):
            if algorithm in seen:
                continue
            for estimate in ranked:
                swapped = self.space.nearest(estimate.knobs | {OPTIMIZER.name: algorithm})
                if algorithm_in(swapped) == algorithm:
                    yield swapped
                    break

    def _explore_stage(self, stage: int, optimizer: Candidate, extrapolates: bool) -> None:
        start = self._start_that_fits(stage, optimizer)
        if not start:
            return
        sizes = self._sizes
        fitting = 0  # how many of the sizes fit; more checkpointing keeps them fitting
        for checkpointing in self.space.values[CHECKPOINTING.name]:
            too_large = len(sizes)
            if extrapolates:
                too_large = fitting + self._count_hopeful(start | {CHECKPOINTING.name: checkpointing}, sizes[fitting:])
            while fitting < too_large:
                middle = (fitting + too_large) // 2
                changes = {CHECKPOINTING.name: checkpointing, MICRO_BATCH.name: sizes[middle]}
                if self._fits(self.space.nearest(start | changes)):
                    fitting = middle + 1
                else:
                    too_large = middle

    def _count_hopeful(self, candidate: Candidate, sizes: list[Value]) -> int:
        """Counts those of the ascending micro batches that may fit, by a dry run of the first."""
        smallest = self.look(self.space.nearest(candidate | {MICRO_BATCH.name: sizes[0]})) if sizes else None
        if not smallest or self._load(smallest) > 1:
            return 0
        return sum(self._load(self._with_micro_batch(smallest, size)) <= _HOPELESS for size in sizes)

    def _with_micro_batch(self, estimate: Estimate, size: Value) -> Estimate:
        """Guesses the peak of the same config with another micro batch."""
        samples = MICRO_BATCH.of(estimate.knobs)
        per_sample = sum(estimate.made_of.get(name, 0) for name in GROW_WITH_THE_BATCH) // samples
        return estimate.with_peak(estimate.peak_bytes + per_sample * (int(size) - samples))

    def _roomiest(self, stage: int, optimizer: Candidate) -> Candidate:
        """Gives the stage's candidate with the largest micro batch and the least checkpointing."""
        unsparing = {MICRO_BATCH.name: self._sizes[-1], CHECKPOINTING.name: self.space.values[CHECKPOINTING.name][0]}
        return moderate(self.space, lean(self.space, stage, **unsparing | optimizer))

    @property
    def _sizes(self) -> list[Value]:
        return self.space.values[MICRO_BATCH.name]

    def _start_that_fits(self, stage: int, optimizer: Candidate) -> Candidate | None:
        """Gives the stage's lean candidate with the least offload that fits, and moderate buffers if those fit too."""
        starts = [lean(self.space, stage, **offload, **optimizer) for offload in OFFLOAD_STEPS]
        start = starts[0]
        if not self._fits(moderate(self.space, start)):
            # If even full offload does not fit, the steps between need no look.
            if not self._fits(start) and not self._fits(starts[-1]):
                return None
            start = next(filter(self._fits, starts))
        roomier = moderate(self.space, start)
        return roomier if self._fits(roomier) else start

    def _in_parallel(self, call: Callable[[Item], object], items: Iterable[Item]) -> None:
        with ThreadPoolExecutor(max(1, self._cores())) as pool:
            list(pool.map(call, items))
