"""Explores a space on dry runs."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from autotune.search import study
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate
from autotune.spec.optimizers import ADAMW, algorithm_of
from autotune.spec.rules import why_not_together
from autotune.spec.setup import Setup
from autotune.spec.space import Identity, Space

Estimating = Callable[[Setup, Candidate], Estimate | str]
Item = TypeVar("Item")
_MOST = 1 << 62
_LEADERS = 3
_SHOWN_TO_OPTUNA = 150
_OFFLOAD_STEPS: tuple[Candidate, ...] = (
    {},
    {"offload_activations": True},
    {"offload_optimizer": "cpu"},
    {"offload_optimizer": "cpu", "offload_param": "cpu", "offload_activations": True},
)
# By stage, least memory first. Only whole matrices let Adafactor factor, and on a flat shard it needs two
# temporaries as large as that, which stage 3's sub-groups keep small.
_FOR_WHOLE_SHARDS = ("adamw_8bit", "lion", "adam_mini", "adamw_torch_fused", "muon", "adafactor")
_LEANEST_OPTIMIZERS = (
    ("adafactor", "adamw_8bit", "lion", "adam_mini", "muon", "adamw_torch_fused"),
    _FOR_WHOLE_SHARDS,
    _FOR_WHOLE_SHARDS,
    ("adamw_8bit", "lion", "adafactor", "adam_mini", "adamw_torch_fused", "muon"),
)


def lean(space: Space, **changes: int | str) -> Candidate:
    """The candidate that should need the least memory without offload, with `changes`."""
    sizes = ("micro_batch", "prefetch_bucket_size", "max_live_parameters", "max_reuse_distance", "reduce_bucket_size")
    wanted: Candidate = dict.fromkeys((*sizes, "param_persistence_threshold", "sub_group_size"), 0)
    wanted |= dict.fromkeys(("overlap_comm", "compile", "offload_activations"), False)
    wanted |= {"offload_optimizer": "none", "offload_param": "none", "checkpointing": True, "attention": "sdpa"}
    start = space.nearest(wanted | changes)
    running = set(map(algorithm_of, space.choices("optimizer", start)))
    ordered = [name for name in _LEANEST_OPTIMIZERS[int(start["zero_stage"])] if algorithm_of(name) in running]
    return space.nearest(wanted | ({"optimizer": ordered[0]} if ordered else {}) | changes)


def leanest(space: Space, stage: int) -> Candidate:
    return lean(space, zero_stage=stage, **_OFFLOAD_STEPS[-1])


def _moderate(space: Space, start: Candidate) -> Candidate:
    """Buffers of about a layer: most of the speed that larger ones would give, for little memory."""
    facts = space.setup.facts
    layer = facts.layer_parameters
    sizes = {"prefetch_bucket_size": layer, "max_live_parameters": _MOST, "reduce_bucket_size": layer}
    sizes |= {"param_persistence_threshold": 10 * facts.hidden_size, "overlap_comm": not space.setup.on_cpu}
    return space.nearest(start | sizes)


class Scout:
    def __init__(
        self, space: Space, estimating: Estimating, load: Callable[[Estimate], float], cores: Callable[[], int]
    ) -> None:
        """`load` is at most 1 for what fits. `cores` is how many dry runs may go on at once."""
        self.space = space
        self.found: dict[Identity, Estimate] = {}
        self.failed: dict[Identity, tuple[Candidate, str]] = {}  # could not be dry-run
        self.invalid = {space.identity(candidate): (candidate, reason) for candidate, reason in space.invalid}
        self._estimating, self._load, self._cores = estimating, load, cores

    def knows(self, candidate: Candidate) -> bool:
        identity = self.space.identity(candidate)
        return identity in self.found or identity in self.failed or identity in self.invalid

    def look(self, candidate: Candidate) -> Estimate | None:
        identity = self.space.identity(candidate)
        if not self.knows(candidate):
            if reason := why_not_together(candidate, self.space.setup):
                self.invalid[identity] = candidate, reason
            elif isinstance(answer := self._estimating(self.space.setup, candidate), str):
                self.failed[identity] = candidate, answer
            else:
                self.found[identity] = answer
        return self.found.get(identity)

    def look_at(self, candidates: Iterable[Candidate]) -> None:
        self._in_parallel(self.look, {self.space.identity(candidate): candidate for candidate in candidates}.values())

    def first_pass(self) -> None:
        """For each stage and each amount of checkpointing, finds the largest micro batch that fits.

        Starting from the lean end finds the few that fit, however thin their slice of the space.
        """
        starts = [
            (int(stage), optimizer)
            for stage in reversed(self.space.values["zero_stage"])
            for optimizer in self._surveyed_optimizers(int(stage))
        ]
        self._in_parallel(lambda start: self._survey_stage(*start), starts)
        self.look_at(self._with_unseen_algorithms())

    def refine(
        self, speeds: Callable[[list[Estimate]], list[float]], count: int, allowed: Callable[[Candidate], bool]
    ) -> bool:
        """Looks at up to `count` more: the leaders' neighbours, and Optuna's proposals. False if none is left."""
        wave: dict[Identity, Candidate] = {}

        def is_new(candidate: Candidate) -> bool:
            is_unseen = allowed(candidate) and not self.knows(candidate) and self.space.identity(candidate) not in wave
            return is_unseen and not why_not_together(candidate, self.space.setup)

        recent = list(itertools.islice(reversed(self.found.values()), _SHOWN_TO_OPTUNA))[::-1]
        seen = [
            study.Observation(e.knobs, speed, self._load(e) - 1)
            for e, speed in zip(recent, speeds(recent), strict=True)
        ]
        ranked = sorted(seen, key=lambda observation: (max(0, observation.violation), -observation.speed))
        around = (near for leader in ranked[:_LEADERS] for near in self.space.neighbours(leader.knobs))
        for candidate in itertools.islice(filter(is_new, around), math.ceil(0.75 * count)):
            wave[self.space.identity(candidate)] = candidate
        while len(wave) < count:
            seed = self.space.setup.seed * 100_003 + len(self.found) + len(self.failed) + len(wave)
            if not (proposal := study.propose(self.space, seen, is_new, seed)):
                break
            wave[self.space.identity(proposal)] = proposal
        self.look_at(wave.values())
        return bool(wave)

    def _fits(self, candidate: Candidate) -> bool:
        estimate = self.look(candidate)
        return estimate is not None and self._load(estimate) <= 1

    def _surveyed_optimizers(self, stage: int) -> list[Candidate]:
        """The leanest algorithm, and the user's own: an answer that keeps it must not be missed."""
        today = algorithm_of(self.space.baseline.get("optimizer"))
        own: Candidate = {"optimizer": "adamw_torch_fused" if today == ADAMW else today}
        starts = [lean(self.space, zero_stage=stage, **changes) for changes in ({}, own)]
        return [{}] if starts[0] == starts[1] else [{}, own]

    def _with_unseen_algorithms(self) -> Iterator[Candidate]:
        """For each algorithm that the survey passed over, the fastest finding under which it runs."""
        ranked = sorted(self.found.values(), key=lambda estimate: (max(1, self._load(estimate)), estimate.step_seconds))
        seen = {algorithm_of(estimate.knobs.get("optimizer")) for estimate in ranked}
        for name in self.space.algorithms:
            if name not in seen:
                swapped = (self.space.nearest(estimate.knobs | {"optimizer": name}) for estimate in ranked)
                yield from itertools.islice((c for c in swapped if algorithm_of(c.get("optimizer")) == name), 1)

    def _survey_stage(self, stage: int, optimizer: Candidate) -> None:
        space = self.space
        starts = [lean(space, zero_stage=stage, **offload, **optimizer) for offload in _OFFLOAD_STEPS]
        if not self._fits(_moderate(space, starts[0])):
            # If even full offload does not fit, the steps between need no look.
            if not self._fits(starts[0]) and not self._fits(starts[-1]):
                return
            starts = [next(filter(self._fits, starts))]
        start = _moderate(space, starts[0]) if self._fits(_moderate(space, starts[0])) else starts[0]
        sizes = space.values["micro_batch"]
        fitting = 0  # how many of the sizes fit; more checkpointing keeps them fitting
        for checkpointing in space.values["checkpointing"]:
            too_large = len(sizes)
            while fitting < too_large:
                middle = (fitting + too_large) // 2
                if self._fits(space.nearest(start | {"checkpointing": checkpointing, "micro_batch": sizes[middle]})):
                    fitting = middle + 1
                else:
                    too_large = middle

    def _in_parallel(self, call: Callable[[Item], object], items: Iterable[Item]) -> None:
        with ThreadPoolExecutor(max(1, self._cores())) as pool:
            list(pool.map(call, items))
