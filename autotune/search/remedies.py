"""Dry-runs the changes that may give a config room, and keeps those that do save memory.

Changes are screened on the model's miniature where it has one, and only the best are dry-run in full.
"""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from autotune.knobs.space import Space
from autotune.predict import fit
from autotune.search import changes
from autotune.search.changes import Change
from autotune.search.finding import Finding
from autotune.search.frontier import Respace, changed_space
from autotune.search.screening import Screening
from autotune.spec.data import Candidate, set_key
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.remedy import Remedy
from autotune.spec.setup import Setup
from autotune.worker.host import host_cores

_WORTH_SAYING = 0.02  # of the memory; a smaller saving is within a dry run's error
_SINGLES = 3  # changes of the config that are tried alone. Screening is cheap, so it tries twice as many
_STEPS = 3  # changes that are added to the best one, in a combination
_SHOWN = 4  # of the remedies that keep the training as it is
_LAYERS_IN_ALL = 100  # of the full dry runs, whose cost grows with the depth
_MIN_FULL_RUNS = 2

Proposer = Callable[[Estimate, Setup], list[Change]]


class RemedySearch:
    """Looks for the remedies of one config. It can be stopped at any time, and keeps what it has found."""

    def __init__(self, space: Space, respace: Respace, screening: Screening, estimate: Estimate) -> None:
        self._space, self._respace, self._screening = space, respace, screening
        self._before = Finding(Change(), space.setup, estimate)
        self._screened_before: Estimate | None = None
        self._tried: list[Change] = []
        self._found: list[Finding] = []

    def shared_run(self, setup: Setup, knobs: Candidate) -> Estimate | NoEstimate:
        """Dry-runs the config with other knobs for another purpose, and takes that as a finding too."""
        estimate = self._screening.exact(setup, knobs)
        own = self._before.estimate.knobs
        change = Change({name: value for name, value in knobs.items() if own.get(name) != value})
        self._tried.append(change)
        if isinstance(estimate, Estimate):
            self._keep([Finding(change, setup, estimate)], self._before)
        return estimate

    def search(self) -> None:
        """Tries single changes, and then combinations. What changes the training is tried only if it may be needed."""
        estimate, setup = self._before.estimate, self._before.setup
        self._try_single_changes()
        if not self._before.has_room:
            one_is_enough = any(finding.has_room for finding in self._found)
            self._combine(changes.config_changes)
            self._try(changes.more_gpus(estimate, setup), self._before)
            if not one_is_enough:
                self._try(changes.training_changes(estimate, setup)[: 2 * self._width], self._before)
                self._combine(_any_changes)
        self._run_the_best_in_full()

    def search_the_config_alone(self) -> None:
        """Tries single changes that keep the job as it is."""
        self._try_single_changes()
        self._run_the_best_in_full()

    def remedies(self) -> list[Remedy]:
        """Gives the best that has been found. What changes the training comes last."""
        return [finding.remedy_for(self._before) for finding in self._shown()]

    @property
    def _width(self) -> int:
        """The number of changes that are tried for each step."""
        return 2 if self._screened_before else 1

    def _try_single_changes(self) -> None:
        estimate, setup = self._before.estimate, self._before.setup
        self._screened_before = self._screening.in_miniature(setup, estimate.knobs)
        if self._before.has_room and not fit.is_slowed_by_retries(estimate):
            self._try(changes.expert_changes(estimate, setup), self._before)
            return
        self._try(changes.allocator_changes(estimate, setup), self._before, in_full=True)
        self._try(changes.config_changes(estimate, setup)[: _SINGLES * self._width], self._before)

    def _combine(self, propose: Proposer) -> None:
        """Adds changes to the best one until it has room. Each is chosen for the peak that the earlier ones leave."""
        if not self._found or any(finding.has_room for finding in self._found):
            return
        best = first = min(self._found, key=lambda finding: finding.load)
        singles, useless = self._found, list[Change]()
        for _ in range(_STEPS):
            additions = [each for each in propose(best.estimate, best.setup) if each not in useless][: self._width]
            better = self._try([best.change | addition for addition in additions], best)
            useless += [each for each in additions if best.change | each not in [one.change for one in better]]
            best = min([best, *better], key=_rank)
            self._found = singles if best is first else [*singles, best]  # the steps on the way are no advice
            if best.has_room:
                return

    def _try(self, wanted: Iterable[Change], before: Finding, in_full: bool = False) -> list[Finding]:
        """Dry-runs new changes side by side, and keeps those that save something."""
        new = [change for change in wanted if change not in self._tried]
        self._tried += new
        kept = []
        with ThreadPoolExecutor(max(1, host_cores())) as pool:
            for finding in pool.map(lambda change: self._look(change, in_full), new):
                kept += self._keep([finding] if finding else [], before)
        return kept

    def _keep(self, findings: list[Finding], before: Finding) -> list[Finding]:
        kept = [finding for finding in findings if _saves(finding, before)]
        self._found = [*self._found, *kept]
        return kept

    def _look(self, change: Change, in_full: bool) -> Finding | None:
        """Gives None for a change that cannot run, or cannot be dry-run."""
        space = self._changed_space(change)
        if not space or space.why_not(space.baseline):
            return None
        setup = space.setup.model_copy(update={"base": copy.deepcopy(space.setup.base)})
        for key, value in change.ds_config.items():
            set_key(setup.base, key, value)
        is_screened = self._screened_before and not in_full
        estimate = (self._screening.rough if is_screened else self._screening.exact)(setup, space.baseline)
        if isinstance(estimate, NoEstimate):
            return None
        finding = Finding(change, setup, estimate)
        return finding.corrected(self._screened_before, self._before) if self._screened_before else finding

    def _changed_space(self, change: Change) -> Space | None:
        """Gives the space whose baseline is the changed config. All that the job left open stays as it was filled."""
        setup = self._before.setup
        job = {"gpus": setup.dims.ranks, "seq_len": setup.seq_len, "global_batch": setup.global_batch} | change.job
        knobs = self._space.given_baseline | self._before.estimate.knobs | change.knobs
        return changed_space(self._respace, **job, baseline=knobs, set={}, space={"knobs": {}})

    def _run_the_best_in_full(self) -> None:
        """A remedy that then saves nothing after all, or cannot be dry-run, makes way for the next."""
        has_a_cure = any(finding.has_room and not finding.estimate.is_rough for finding in self._found)
        runs_left = max(0 if has_a_cure else _MIN_FULL_RUNS, _LAYERS_IN_ALL // max(1, self._before.setup.facts.layers))
        while runs_left:
            rough = [finding for finding in self._shown() if finding.estimate.is_rough]
            wave = sorted(rough, key=lambda finding: not finding.has_room)[: min(runs_left, _MIN_FULL_RUNS)]
            if not wave:
                return
            runs_left -= len(wave)
            with ThreadPoolExecutor(max(1, host_cores())) as pool:
                exact = list(pool.map(lambda finding: self._look(finding.change, in_full=True), wave))
            self._found = [finding for finding in self._found if finding not in wave]
            self._keep(list(filter(None, exact)), self._before)

    def _shown(self) -> list[Finding]:
        """Gives the remedies on these GPUs, then those on more, and last those that change the training."""
        needed = [each for each in self._found if not any(map(each.is_needless_beside, self._found))]
        ranked = sorted(needed, key=_rank)
        same_job = [finding for finding in ranked if not finding.change.job][:_SHOWN]
        other_jobs = [finding for finding in ranked if finding.change.job]
        return same_job + sorted(other_jobs, key=lambda finding: finding.change.changes_training)


def _any_changes(estimate: Estimate, setup: Setup) -> list[Change]:
    proposed = [*changes.config_changes(estimate, setup), *changes.training_changes(estimate, setup)]
    return sorted(proposed, key=lambda change: -change.promise)


def _rank(finding: Finding) -> tuple[float, float]:
    """Of those that have room the fastest comes first, and of the others the smallest."""
    return max(finding.load, fit.TIGHT_SHARE), -finding.speed


def _saves(finding: Finding, before: Finding) -> bool:
    """Tells whether a change saves memory where that is lacking."""
    if before.load > 1 >= finding.load and not finding.estimate.is_rough:
        return True
    on_the_host = finding.estimate.host_peak_bytes < (1 - _WORTH_SAYING) * before.estimate.host_peak_bytes
    if on_the_host and changes.host_lacks_room(before.estimate, before.setup):
        return True
    on_the_device = finding.needed_bytes < (1 - _WORTH_SAYING) * before.needed_bytes
    return on_the_device and not changes.only_the_host_lacks_room(before.estimate, before.setup)
