"""The two kinds of dry run that a plan has, and when each is enough."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune.predict import fit
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.setup import Setup

Estimating = Callable[[Setup, Candidate], Estimate | NoEstimate]

_CLEAR_OF_THE_LIMIT = 0.15  # as a share of it; a miniature's peak is hardly ever that far off


@dataclass(frozen=True)
class Screening:
    """A candidate is screened on the model's miniature, and dry-run in full only where that matters."""

    exactly: Estimating
    in_miniature: Callable[[Setup, Candidate], Estimate | None]
    on_dry_run: Callable[[], None] = lambda: None

    def exact(self, setup: Setup, candidate: Candidate) -> Estimate | NoEstimate:
        """Dry-runs the whole model."""
        estimate = self.exactly(setup, candidate)
        self.on_dry_run()
        return estimate

    def rough(self, setup: Setup, candidate: Candidate) -> Estimate | NoEstimate:
        """Dry-runs the miniature, or the whole model if it has none."""
        estimate = self.in_miniature(setup, candidate)
        if not estimate:
            return self.exact(setup, candidate)
        self.on_dry_run()
        return estimate

    def for_a_verdict(self, setup: Setup, candidate: Candidate) -> Estimate | NoEstimate:
        """Gives an estimate that is exact enough to tell whether the candidate fits."""
        estimate = self.rough(setup, candidate)
        if isinstance(estimate, NoEstimate) or not estimate.is_rough:
            return estimate
        is_clear = abs(fit.share_of_limit(estimate, setup) - 1) > _CLEAR_OF_THE_LIMIT
        return estimate if is_clear else self.exact(setup, candidate)
