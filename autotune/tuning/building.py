"""Builds the ops that a run is sure to use, side by side, while dry runs go on."""

import contextlib
import threading
from collections.abc import Callable

from autotune.knobs.build import build_config
from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.space import Space
from autotune.launch.pool import Pool
from autotune.search.explorer import Explorer
from autotune.search.gate import Gate
from autotune.search.screening import Estimating
from autotune.search.starting_points import lean
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.optimizer_config import ADAM_BUILDERS, ops_needed
from autotune.spec.setup import Setup


class _BuildsEnded(Exception):
    """Ends the dry runs that only filled the time."""


class Builds:
    """The builds before a run's first trial. Their outcome tells the space whether another optimizer must stand in."""

    def __init__(self, pool: Pool, say: Callable[[str], None], check: Callable[[], None]) -> None:
        self._pool = pool
        self._say = say
        self._check = check
        self._started: list[str] = []
        self._is_compiling = False  # and not only loading what an earlier run built
        self._asking = threading.Lock()  # for dry runs go on in several threads

    def begin(self, space: Space) -> None:
        """Starts to build the baseline's ops. Those of offload are only loaded, and only if they are built already."""
        certain = _ops_of(space, space.baseline)
        possible = list(dict.fromkeys(certain + _ops_of_offload(space)))
        built = self._pool.built_ops(possible, self._check) if possible else []
        self._load(built)
        self._compile(certain)

    def finish(self, space: Space, estimating: Estimating) -> list[str]:
        """Adds the ops of offload if dry runs call for them, waits for all builds, and names those that failed."""
        undecided = [op for op in _ops_of_offload(space) if op not in self._started]
        if undecided and not _fits_without(undecided, space, estimating):
            self._compile(undecided)
        leader = self._explore_meanwhile(space, estimating) if self._is_compiling else None
        if leader:
            self._compile([op for op in _ops_of(space, leader) if op in undecided])
        # What breaks one of the two Adams, such as the wrong nvcc, usually breaks the other.
        if any(op in ADAM_BUILDERS for op in self._broken()):
            self._load(list(ADAM_BUILDERS))
        return self._broken()

    def _compile(self, ops: list[str]) -> None:
        if not self._is_compiling and any(op not in self._started for op in ops):
            self._is_compiling = True
            self._say("Building DeepSpeed's optimizers, which takes a few minutes the first time.")
        self._load(ops)

    def _load(self, ops: list[str]) -> None:
        new = [op for op in ops if op not in self._started]
        if new:
            self._pool.start_builds(new, self._check)
            self._started += new

    def _broken(self) -> list[str]:
        return [op for op in self._started if self._pool.why_not_built(op, self._check)]

    def _explore_meanwhile(self, space: Space, estimating: Estimating) -> Candidate | None:
        """Makes the search's first dry runs, which it will find done. Gives the fastest of those that should fit."""
        if space.setup.dry_runs_on_other_libraries:
            return None

        def while_building(setup: Setup, candidate: Candidate) -> Estimate | NoEstimate:
            with self._asking:
                if not self._pool.is_building(self._check):
                    raise _BuildsEnded
            return estimating(setup, candidate)

        load = Gate(space.setup).load
        explorer = Explorer(space, while_building, load, lambda: self._pool.free_cores, self._check)
        with contextlib.suppress(_BuildsEnded):
            explorer.look(space.baseline)
            explorer.first_pass(extrapolates=True)
        fitting = [found for found in explorer.found.values() if load(found) <= 1 and space.obeys_pins(found.knobs)]
        return min(fitting, key=lambda found: found.step_seconds).knobs if fitting else None


def _ops_of(space: Space, candidate: Candidate) -> list[str]:
    return ops_needed(build_config(space.setup, candidate), candidate)


def _ops_of_offload(space: Space) -> list[str]:
    if space.setup.on_cpu:  # where offload saves nothing
        return []
    return _ops_of(space, space.nearest({ZERO_STAGE.name: 3, OFFLOAD_OPTIMIZER.name: "cpu"}))


def _fits_without(ops: list[str], space: Space, estimating: Estimating) -> bool:
    """Tells whether a dry run shows room for the baseline or the leanest config, where that needs none of the ops."""
    if space.setup.dry_runs_on_other_libraries:  # which are not started yet
        return False
    load = Gate(space.setup).load
    highest_stage = int(space.values[ZERO_STAGE.name][-1])
    for candidate in (space.baseline, lean(space, highest_stage)):
        if space.why_not(candidate) or not space.obeys_pins(candidate) or set(ops) & set(_ops_of(space, candidate)):
            continue
        estimate = estimating(space.setup, candidate)
        if isinstance(estimate, Estimate) and load(estimate) <= 1:
            return True
    return False
