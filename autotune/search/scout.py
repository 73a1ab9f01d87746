"""Chooses the dry runs of a search with trials: those most likely to find a candidate that is worth one."""

import math
import statistics
from collections.abc import Callable

import numpy as np

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.space import Identity
from autotune.search.explorer import ROOMY
from autotune.search.guesses import Guesses
from autotune.search.prospects import Prospects
from autotune.search.speed_model import expected_gain
from autotune.search.starting_points import roomier
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate

Hopes = Callable[[list[Estimate]], list[float]]  # gives the log speed that may be hoped for of each

_MAX_WAVE = 16  # a wave fills the cores, but a large one would follow leaders that are out of date
_MIN_WAVE_OF_TPE = 4
_LEADERS = 6  # whose neighbours come into question, besides those of each stage's fastest
_NEARLY_FITS = 1.25  # of the limit; one knob may bring such a candidate within it
_REMEMBERED = 150  # of the latest findings, besides the leaders, so that a wave's cost does not grow with the run
_LEAST_LOAD = 0.01  # stands for a job with no limit


class Scout:
    """Makes waves of dry runs beside the findings that promise most."""

    def __init__(self, prospects: Prospects, hopes: Hopes, allowed: Callable[[Candidate], bool]) -> None:
        self._prospects, self._space, self._explorer = prospects, prospects.space, prospects.explorer
        self._hopes, self._allowed = hopes, allowed
        self._leaders: list[Estimate] = []  # of the last wave
        self._neighbours: dict[Identity, dict[Identity, Candidate]] = {}

    def look_round(self, also: list[Candidate]) -> None:
        """Makes the first pass, and looks at these candidates too."""
        self._prospects.look_round()
        self._explorer.look_at([*also, *filter(self._allowed, roomier(self._space, self._fitting()))])

    def look_beside_the_leaders(self, worthwhile_gain: float) -> bool:
        """Makes a wave, if it should find something this much better than all findings. Tells whether it made one."""
        wave = self._ranked_neighbours()[: self._cores]
        if not wave or wave[0][0] < worthwhile_gain:
            return False
        self._explorer.look_at(candidate for _, candidate in wave)
        return True

    def look_further(self) -> bool:
        """Makes a wave that can leave the leaders' surroundings. Tells whether anything was left to look at."""
        wave = max(_MIN_WAVE_OF_TPE, self._cores)
        return bool(self._cores) and self._explorer.refine(self._hopes, wave, self._allowed)

    def look_round_crashes(self) -> None:
        """All findings may share a knob that crashes, so the leaders get a look without it."""
        crashes = self._prospects.crashes
        if crashes.has_suspects and self._cores:
            ways = [way for leader in _first_of_each_stage(self._fitting()) for way in crashes.ways_round(leader.knobs)]
            self._explorer.look_at(filter(self._allowed, ways))

    @property
    def _cores(self) -> int:
        return min(_MAX_WAVE, self._prospects.cores())

    def _latest(self) -> list[Estimate]:
        return list(self._explorer.found.values())[-_REMEMBERED:]

    def _by_hope(self, estimates: list[Estimate]) -> list[Estimate]:
        return [estimates[position] for position in np.argsort(self._hopes(estimates))[::-1]]

    def _fitting(self, load: float = 1) -> list[Estimate]:
        """Gives the findings that should fit and not crash, the most hopeful first."""
        prospects, found = self._prospects, _distinct([*self._latest(), *self._leaders])
        fitting = [estimate for estimate in found if prospects.gate.load(estimate) <= load]
        safe = [estimate for estimate in fitting if prospects.crashes.chance(estimate.knobs) > 0]
        return self._by_hope(safe or fitting)

    def _ranked_neighbours(self) -> list[tuple[float, Candidate]]:
        """Gives the leaders' unseen neighbours with the gain that is expected of a dry run of each, largest first."""
        fitting = self._fitting() if self._cores else []
        if not fitting:
            return []
        leaders = self._leaders = [
            *fitting[:_LEADERS],
            *_first_of_each_stage(fitting),
            *self._fitting(_NEARLY_FITS)[:_LEADERS],
        ]
        around = {identity: knobs for leader in leaders for identity, knobs in self._neighbours_of(leader).items()}
        unseen = [knobs for knobs in around.values() if not self._explorer.knows(knobs) and self._allowed(knobs)]
        seen = _distinct([*leaders, *self._latest()])
        guesses = Guesses(self._space, [estimate.knobs for estimate in seen], unseen)
        hopes, hope_deviations = guesses.of(np.array(self._hopes(seen)))
        log_loads = [math.log(max(_LEAST_LOAD, self._prospects.gate.load(estimate))) for estimate in seen]
        loads, load_deviations = guesses.of(np.array(log_loads))
        (to_beat,) = self._hopes(fitting[:1])
        gains = [
            expected_gain(hope - to_beat, hope_deviation) * statistics.NormalDist(load, load_deviation).cdf(0)
            for hope, hope_deviation, load, load_deviation in zip(
                hopes, hope_deviations, loads, load_deviations, strict=True
            )
        ]
        return sorted(zip(gains, unseen, strict=True), key=lambda pair: -pair[0])

    def _neighbours_of(self, leader: Estimate) -> dict[Identity, Candidate]:
        space, identity = self._space, self._space.identity(leader.knobs)
        if identity not in self._neighbours:
            self._prospects.check()
            neighbours = space.neighbours(leader.knobs, has_room=self._prospects.gate.load(leader) < ROOMY)
            self._neighbours[identity] = {space.identity(each): each for each in neighbours if not space.why_not(each)}
        return self._neighbours[identity]


def _distinct(estimates: list[Estimate]) -> list[Estimate]:
    return list({id(estimate): estimate for estimate in estimates}.values())


def _first_of_each_stage(estimates: list[Estimate]) -> list[Estimate]:
    first: dict[int, Estimate] = {}
    for estimate in estimates:
        first.setdefault(ZERO_STAGE.of(estimate.knobs), estimate)
    return list(first.values())
