"""Ranks a plan's findings, and keeps the best of each way to train."""

from autotune.knobs.families.offload import OFFLOADS
from autotune.knobs.registry import MAIN_KNOBS
from autotune.knobs.space import Space
from autotune.predict import fit
from autotune.search.same_model import new_knobs
from autotune.spec.estimate import Estimate
from autotune.spec.optimizers import algorithm_in
from autotune.spec.parallel import LAYOUT_KNOBS

LENGTH = 5
_SAME_SPEED = 0.01  # far below the prediction's error, so among such configs the smallest is listed
_SAME_PEAK = 0.01  # which is a dry run's own error
# Configs that agree in these are one way to train, and the shortlist has each way once.
_WAY_TO_TRAIN = (*MAIN_KNOBS, *(offload.name for offload in OFFLOADS), *LAYOUT_KNOBS)

Way = tuple[object, ...]


def way_of(estimate: Estimate) -> Way:
    """Gives what is equal for configs that train in the same way."""
    return tuple(estimate.knobs.get(name) for name in _WAY_TO_TRAIN)


def _seconds(estimate: Estimate) -> float:
    return estimate.step_seconds


def _is_faster(challenger: Estimate, leader: Estimate) -> bool:
    return challenger.step_seconds * (1 + _SAME_SPEED) < leader.step_seconds


class Ranking:
    """Orders the estimates of one space."""

    def __init__(self, space: Space) -> None:
        self._space = space

    def fitting(self, estimates: list[Estimate]) -> list[Estimate]:
        """Gives those that should fit."""
        return [estimate for estimate in estimates if fit.share_of_limit(estimate, self._space.setup) <= 1]

    def is_tight(self, estimate: Estimate) -> bool:
        """Tells whether a config is so close to the limit that only a trial can tell whether it fits."""
        return fit.is_tight(estimate, self._space.setup)

    def rank(self, estimate: Estimate) -> tuple[bool, float]:
        """Orders configs for the first place. One that has room beats any that is tight, for that may run out."""
        return self.is_tight(estimate), estimate.step_seconds

    def is_better(self, challenger: Estimate, leader: Estimate) -> bool:
        """Tells whether a config ranks above the leader by more than a tie."""
        return (self.is_tight(challenger), challenger.step_seconds * (1 + _SAME_SPEED)) < self.rank(leader)

    def keeps_algorithm(self, estimate: Estimate) -> bool:
        """Tells whether a config has the user's own algorithm for its optimizer."""
        return algorithm_in(estimate.knobs) == algorithm_in(self._space.baseline)

    def shortlist(self, estimates: list[Estimate]) -> list[Estimate]:
        """Gives the best of each way to train, so that the list is not five sizes of one bucket.

        The best comes first, and the others follow by their speed, tight or not.
        """
        return self._shortlist(estimates, None)

    def led_by(self, first: Estimate | None, estimates: list[Estimate]) -> list[Estimate]:
        """Gives the shortlist with `first` at its head, unless that does not fit or another is better, or smaller.

        So a leader does not change for a mere tie, which would need dry runs of its own.
        """
        shortlist = self.shortlist(estimates)
        if not first or not self.fitting([first]):
            return shortlist
        best = shortlist[0]
        is_a_tie = self.is_tight(best) == self.is_tight(first)
        is_beaten = self.is_better(best, first) or (is_a_tie and self._smallest([first, best]) is not first)
        return shortlist if is_beaten else self._shortlist(estimates, first)

    def _shortlist(self, estimates: list[Estimate], first: Estimate | None) -> list[Estimate]:
        fitting = self.fitting(estimates)
        best = self._best_of_each_way(fitting)
        first = first or min(best, key=self.rank, default=None)
        if not first:
            return []
        others = sorted((each for each in best if self._may_follow(each, first)), key=_seconds)
        shortlist = [first, *others][:LENGTH]
        keeping = min(filter(self.keeps_algorithm, fitting), key=self.rank, default=None)
        if not keeping or any(map(self.keeps_algorithm, shortlist)):
            return shortlist
        # Whoever would rather keep their algorithm gets an answer too.
        return [first, *sorted([*shortlist[1 : LENGTH - 1], keeping], key=_seconds)]

    def _best_of_each_way(self, estimates: list[Estimate]) -> list[Estimate]:
        """A way comes twice if it is clearly faster when it is tight."""
        by_way: dict[Way, list[Estimate]] = {}
        for estimate in estimates:
            by_way.setdefault(way_of(estimate), []).append(estimate)
        best = []
        for alike in by_way.values():
            fastest = self._best_of_a_way(alike)
            roomy = [estimate for estimate in alike if not self.is_tight(estimate)]
            safest = self._best_of_a_way(roomy) if roomy and self.is_tight(fastest) else fastest
            best += [safest, fastest] if _is_faster(fastest, safest) else [safest]
        return best

    def _may_follow(self, estimate: Estimate, first: Estimate) -> bool:
        """Leaves out the first's own way, and a tie that would come before it."""
        if self.is_tight(estimate) and not self.is_tight(first):
            return way_of(estimate) != way_of(first) or _is_faster(estimate, first)
        return way_of(estimate) != way_of(first) and self.rank(estimate) >= self.rank(first)

    def _best_of_a_way(self, estimates: list[Estimate]) -> Estimate:
        fastest = min(map(_seconds, estimates))
        tied = [estimate for estimate in estimates if estimate.step_seconds <= fastest * (1 + _SAME_SPEED)]
        preferred = list(filter(self.keeps_algorithm, tied)) or tied
        return self._smallest(sorted(preferred, key=lambda each: each.peak_bytes))

    def _smallest(self, estimates: list[Estimate]) -> Estimate:
        """Gives the one that needs the least memory. A knob that the user would have to apply must save some.

        Of those that tie in both, it gives the earliest.
        """
        least = min(estimate.peak_bytes for estimate in estimates)
        tied = [estimate for estimate in estimates if estimate.peak_bytes <= least * (1 + _SAME_PEAK)]
        return min(tied, key=lambda estimate: len(new_knobs(estimate.knobs, self._space.baseline)))
