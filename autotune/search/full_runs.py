"""Dry-runs the whole model for the configs that screening puts on the shortlist."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from autotune.knobs.space import Identity
from autotune.predict import fit
from autotune.search.expandable import with_expandable_segments
from autotune.search.explorer import Explorer
from autotune.search.screening import Estimating
from autotune.search.shortlist import Ranking, Way, way_of
from autotune.spec.estimate import Caveat, Estimate, NoEstimate

# A full dry run's cost grows with the depth, so a deep model gets a shorter list.
_LAYERS_IN_ALL = 120
_LAYERS_FOR_A_TRIAL = 8  # so that a user who allows more dry runs gets a longer one
_MIN_RUNS = 2
_MAX_FAILURES = 3  # after these, it is the model that cannot be dry-run, and not a config
_ONLY_SCREENED = Caveat("the plan did not dry-run the whole model for it", "of a few layers, scaled up")


def marked_if_rough(estimate: Estimate) -> Estimate:
    """Gives an estimate for the user's eyes: one that was only screened says so."""
    if not estimate.is_rough:
        return estimate
    text = ". Also, ".join(filter(None, [_ONLY_SCREENED.text, estimate.caveat]))
    return estimate.model_copy(update={"caveat": text, "caveat_cause": _ONLY_SCREENED.cause})


class FullRuns:
    """Keeps the exact estimates of a plan, and corrects the screened ones by them.

    A corrected finding has the best figure for its memory, and still its screened time. Screened times are all a
    little off in the same way, so they rank well among themselves, and badly against exact ones.
    """

    def __init__(self, explorer: Explorer, exact: Estimating, cores: Callable[[], int]) -> None:
        self._explorer = explorer
        self._space = explorer.space
        self._ranking = Ranking(explorer.space)
        self._exact = exact
        self._cores = cores
        self._runs: dict[Identity, Estimate | NoEstimate] = {}
        self._missed_bytes: dict[Way, int] = {}  # how much more a way to train needed than screening said

    @property
    def count(self) -> int:
        """The number of candidates that were dry-run in full after being screened."""
        return len(self._runs)

    @property
    def failures(self) -> list[str]:
        """Why some of those have no estimate."""
        return [run.reason for run in self._runs.values() if isinstance(run, NoEstimate)]

    def exact_estimates(self) -> list[Estimate]:
        """Gives all findings that are exact."""
        estimates = map(self.exact_of, list(self._explorer.found.values()))
        return [estimate for estimate in estimates if estimate]

    def exact_of(self, finding: Estimate) -> Estimate | None:
        """Gives a finding's exact estimate, if it has one."""
        exact = self._runs.get(self._identity(finding)) if finding.is_rough else finding
        return exact if isinstance(exact, Estimate) else None

    def corrected(self, finding: Estimate) -> Estimate | None:
        """Gives a finding with the memory that full runs suggest, or None if its own full run failed."""
        identity = self._identity(finding)
        screened = self._explorer.found[identity]  # `finding` may have been corrected before
        if not screened.is_rough:
            return screened
        if identity in self._runs:
            exact = self.exact_of(screened)
            figures = {"least_memory_bytes", *(name for name in Estimate.model_fields if name.startswith("host_"))}
            return screened.model_copy(update=exact.model_dump(include=figures)) if exact else None
        needed = fit.least_memory(screened, self._space.setup) + self._missed_bytes.get(way_of(screened), 0)
        return screened.model_copy(update={"least_memory_bytes": needed})

    def corrected_findings(self) -> list[Estimate]:
        """Gives all of the explorer's findings, corrected."""
        return list(filter(None, map(self.corrected, list(self._explorer.found.values()))))

    def near_miss(self, first: Estimate | None) -> Estimate | None:
        """Gives the finding that would beat the first, if the allocator lost nothing between its tensors."""
        outside = fit.outside_allocator(self._space.setup)
        unknown = [each for each in self._explorer.found.values() if way_of(each) not in self._missed_bytes]
        hopeful = [each.model_copy(update={"least_memory_bytes": each.peak_bytes + outside}) for each in unknown]
        best = next(iter(self._ranking.shortlist(list(filter(self._is_waiting, hopeful)))), None)
        return best if best and (not first or self._ranking.is_better(best, first)) else None

    def check_the_shortlist(self, first: Estimate | None, trials: int | None) -> None:
        """Goes on until the shortlist has been run, or enough has been and something fits, with room if any may.

        A config that needs more than it seemed to makes way for the next, which is then run too.
        """
        layers_in_all = max(_LAYERS_IN_ALL, _LAYERS_FOR_A_TRIAL * (trials or 0))
        most_runs = max(_MIN_RUNS, layers_in_all // self._space.setup.facts.layers)
        while (waiting := self.waiting(first)) and len(self.failures) < _MAX_FAILURES:
            fitting = self._ranking.fitting(self.exact_estimates())
            keeping = list(filter(self._ranking.keeps_algorithm, waiting))
            if self.count < most_runs:
                self.run(waiting[: most_runs - self.count])
            elif not fitting or (all(map(self._ranking.is_tight, fitting)) and not self._ranking.is_tight(waiting[0])):
                self.run(waiting[:1])
            elif keeping and not any(map(self._ranking.keeps_algorithm, fitting)):
                self.run(keeping[:1])
            else:
                return

    def waiting(self, first: Estimate | None) -> list[Estimate]:
        """Gives the configs of the shortlist that are yet to be run."""
        shortlist = self._ranking.led_by(self.corrected(first) if first else None, self.corrected_findings())
        return list(filter(self._is_waiting, shortlist))

    def run(self, findings: Iterable[Estimate | None]) -> None:
        """Dry-runs the whole model for those of these findings that have only been screened, side by side."""
        with ThreadPoolExecutor(max(1, self._cores())) as pool:
            list(pool.map(self._run, [each for each in findings if each and self._is_waiting(each)]))
        self._add_expandable_segments()

    def _add_expandable_segments(self) -> None:
        """Adds findings that need no new dry run, only another replay of the allocator."""
        for estimate in self.exact_estimates():
            knobs = with_expandable_segments(self._space, estimate)
            if knobs and not self._explorer.knows(knobs):
                again = self._exact(self._space.setup, knobs)
                if isinstance(again, Estimate):
                    self._explorer.found[self._space.identity(knobs)] = again

    def _run(self, finding: Estimate) -> None:
        setup, identity = self._space.setup, self._identity(finding)
        exact = self._runs[identity] = self._exact(setup, finding.knobs)
        if isinstance(exact, Estimate):
            screened = self._explorer.found[identity]
            self._missed_bytes[way_of(screened)] = fit.least_memory(exact, setup) - fit.least_memory(screened, setup)

    def _is_waiting(self, finding: Estimate) -> bool:
        return finding.is_rough and self._identity(finding) not in self._runs

    def _identity(self, finding: Estimate) -> Identity:
        return self._space.identity(finding.knobs)
