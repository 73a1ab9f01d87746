"""Which knob matters, by dry runs alone."""

import math

from autotune.predict import fit
from autotune.search.effects import MIN_EFFECT, predictable_alternatives
from autotune.search.explorer import Explorer
from autotune.search.shortlist import Ranking, way_of
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate
from autotune.spec.outcome import Effect


class Alternatives:
    """Dry-runs a plan's leaders with each knob changed alone.

    Screening is rough, so there a leader takes over what an earlier one of the same way to train has shown of a knob.
    """

    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self._space = explorer.space
        self._ranking = Ranking(explorer.space)
        self._leaders: list[Estimate] = []

    def look_at(self, leader: Estimate) -> None:
        """Dry-runs the alternatives that are not known, and those that an earlier leader would have gained by."""
        leader = self._as_found(leader)
        wanted = []
        for name, knobs in self._alternatives(leader).items():
            pair = self._pair(leader, name)
            if not pair or self._would_gain(*pair):
                wanted.append(knobs)
        self._leaders.append(leader)
        self._explorer.look_at(wanted)

    def effects(self, chosen: Estimate) -> list[Effect]:
        """Gives the effects that have been seen. What decides the fit comes first, then the largest."""
        found = self._as_found(chosen)
        pairs = {name: self._pair(found, name) for name in self._alternatives(found)}
        effects = [self._effect(name, chosen, *pair) for name, pair in pairs.items() if pair]
        return sorted(effects, key=lambda effect: (effect.other_fits, -abs(math.log(effect.speed_ratio))))

    def _effect(self, name: str, chosen: Estimate, leader: Estimate, other: Estimate) -> Effect:
        setup = self._space.setup
        ratio = other.step_seconds / leader.step_seconds
        # The chosen config's own figure is exact, and the difference comes from the pair.
        needed = fit.least_memory(chosen, setup) + fit.least_memory(other, setup) - fit.least_memory(leader, setup)
        return Effect(
            knob=name,
            value=leader.knobs[name],
            against=other.knobs[name],
            basis="predicted",
            speed_ratio=ratio,
            is_clear=abs(math.log(ratio)) > MIN_EFFECT,
            extra_bytes=leader.peak_bytes - other.peak_bytes,
            other_fits=fit.share_of_limit(other.model_copy(update={"least_memory_bytes": needed}), setup) <= 1,
        )

    def _pair(self, leader: Estimate, name: str) -> tuple[Estimate, Estimate] | None:
        """Gives two findings that differ in this knob alone, of which the first has the leader's value."""
        earlier = [each for each in reversed(self._leaders) if each.is_rough and way_of(each) == way_of(leader)]
        for each in [leader, *earlier]:
            knobs = self._alternatives(each).get(name) if each.knobs.get(name) == leader.knobs[name] else None
            other = self._explorer.found.get(self._space.identity(knobs)) if knobs else None
            if other:
                return each, other
        return None

    def _would_gain(self, leader: Estimate, other: Estimate) -> bool:
        return bool(self._ranking.fitting([other])) and self._ranking.is_better(other, leader)

    def _alternatives(self, leader: Estimate) -> dict[str, Candidate]:
        return predictable_alternatives(self._space, leader.knobs, [])

    def _as_found(self, estimate: Estimate) -> Estimate:
        """Gives a config as it was screened, for its alternatives are screened too."""
        return self._explorer.found[self._space.identity(estimate.knobs)]
