"""The default sampler: of the candidates that dry runs have seen, it draws the one with the most to gain."""

import math
import random
import statistics
from typing import Any, NamedTuple

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from autotune.knobs.families.compile import COMPILE
from autotune.search import parameters, study
from autotune.search.launches import Launches
from autotune.search.prospects import Prospects, work_of
from autotune.search.scout import Scout
from autotune.search.speed_model import SpeedModel, expected_gain
from autotune.spec.data import Candidate, Value
from autotune.spec.estimate import Estimate
from autotune.spec.record import Record

_FIRST_WAVES = 2  # of dry runs beside the first trial; each later one gets one
_MAX_WAVES = 12  # between two trials
_LEAST_SHARE = 0.1  # of a trial, that dry runs are taken to cost
_FRUITLESS_WAVES = 12  # before the search gives up
_FRUITLESS_WAVES_IF_NOTHING_FITS = 1  # if not even the leanest configs fit, there is little left to find
_MAX_OPEN = 100  # candidates waiting for a trial; beyond this, more dry runs only slow each proposal down
_DRAWS_AFTER_A_CRASH = 30  # of which the least suspect runs, where there are no dry runs
_SURE = 0.95  # a chance to fit
_FAVOURITES = 3  # the fastest by the uncorrected predictions
_EARLIER_LEADERS = 3  # of a warm start, which are dry-run for this job
_WORTH_A_TRIAL = 0.01  # an expected gain in speed that a user would notice at all
_WORTH_OF_NOISE = 0.25  # a gain far below the noise could not be confirmed


class Outlook(NamedTuple):
    """What the sampler would draw now."""

    knobs: Candidate | None  # None if nothing is left
    gain: float  # that is expected of it, in log speed
    is_settled: bool  # no further candidate should pay for its trial


class InformedSampler(BaseSampler):
    """Corrects the dry runs' predictions by the study's trials, and draws by expected improvement.

    Each gain is weighted by the candidate's chance to fit and not to crash. Where no dry run can be made, TPE steers.
    """

    def __init__(self, prospects: Prospects, earlier: list[Record]) -> None:
        """`earlier` are a similar job's trials, fastest first."""
        self._prospects, self._space, self._explorer = prospects, prospects.space, prospects.explorer
        self._earlier = earlier
        self._launches = Launches(self._space)
        self._has_read: set[int] = set()  # numbers of the study's trials
        self._has_explored = False
        self._has_looked_ahead = False
        self._scout = Scout(prospects, self._hopes, self._may_look_at)
        self._compiles = self._space.values[COMPILE.name][0]
        self._outlook: Outlook | None = None
        self.model = SpeedModel(self._space, earlier, self._launches.noise().deviation)

    # As Optuna calls it

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return parameters.distributions(self._space)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        knobs = self.outlook(study).knobs or {}
        self._outlook = None
        return parameters.of_candidate(self._space, knobs)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._space.values[param_name][0]

    # For the search, which must know whether to ask at all

    def outlook(self, study: Study, may_converge: bool = False) -> Outlook:
        """Gives what it would draw now, after any dry runs that are worth their time."""
        self._catch_up(study)
        if not self._outlook or (self._outlook.knobs and not self._prospects.is_new(self._outlook.knobs)):
            self._outlook = self._look_out(may_converge)
        return self._outlook

    def look_ahead(self, study: Study) -> None:
        """Makes dry runs while a trial runs, so that the devices need not wait for them."""
        self._catch_up(study)
        waves = 1
        if not self._has_explored:
            self._look_round()
            waves = _FIRST_WAVES
        for _ in range(waves):
            if len(self._prospects.open()) >= _MAX_OPEN or not self._scout.look_beside_the_leaders(0):
                break
        self._has_looked_ahead = True
        self._outlook = None

    def doubtful_rival(self) -> Record | None:
        """Gives a trial to repeat, if the noise may hide that it beats the leader by more than the best draw should."""
        rivals = self._launches.fastest()
        estimates = [record.estimate for record in rivals if record.estimate]
        if len(estimates) < max(2, len(rivals)):
            return None
        gains = self._expected_gains(estimates)
        if max(gains) < max(self._worthwhile_gain, self._outlook.gain if self._outlook else 0):
            return None
        leader = rivals[int(self.model.log_seconds(estimates).argmin())]
        return min(rivals[gains.index(max(gains))], leader, key=self._launches.count)

    # Learning

    def _catch_up(self, study: Study) -> None:
        unread = [trial for trial in study.get_trials(deepcopy=False) if trial.number not in self._has_read]
        records = [record for trial in unread if (record := parameters.record_of(trial))]
        self._has_read.update(trial.number for trial in unread if trial.state.is_finished())
        for record in records:
            self._launches.add(record)
        if records:
            self.model = SpeedModel(self._space, self._earlier + self._launches.all, self._launches.noise().deviation)
            self._compiles = self._compile_that_has_won()
            self._outlook = None

    @property
    def _worthwhile_gain(self) -> float:
        return max(_WORTH_A_TRIAL, _WORTH_OF_NOISE * self.model.noise)

    # Choosing

    def _look_out(self, may_converge: bool) -> Outlook:
        if not self._has_explored and self._prospects.cores():
            self._look_round()
        if not self._explorer.found:
            return Outlook(self._drawn_blind(), 0, is_settled=False)
        self._scout.look_round_crashes()
        choice, gain = self._most_promising()
        for _ in range(_MAX_WAVES):
            # The devices wait for these dry runs, so they must promise more for their time than a trial does.
            to_beat = max(gain, self._worthwhile_gain) if may_converge else gain
            if not self._scout.look_beside_the_leaders(to_beat * self._dry_runs_share()):
                break
            choice, gain = self._most_promising()
        for _ in range(_FRUITLESS_WAVES if self._launches.best else _FRUITLESS_WAVES_IF_NOTHING_FITS):
            if choice or not self._scout.look_further():
                break
            choice, gain = self._most_promising()
        if gain >= self._worthwhile_gain:
            return Outlook(choice, gain, is_settled=False)
        overlooked = self._without_a_dry_run() or self._favourite()
        return Outlook(overlooked or choice, gain, is_settled=not overlooked)

    def _most_promising(self) -> tuple[Candidate | None, float]:
        """Gives the open candidate with the highest expected gain, weighted by its chance to train, and that gain."""
        estimates = self._worth_the_risk(self._prospects.open())
        if not estimates:
            return None, 0.0
        scores = self._scores(estimates)
        work = work_of(estimates[scores.index(max(scores))], self._space)
        equally_fast = [estimate for estimate in estimates if work_of(estimate, self._space) == work]
        safest = min(equally_fast, key=lambda estimate: (-self._prospects.chance(estimate), estimate.peak_bytes))
        return safest.knobs, max(scores)

    def _worth_the_risk(self, estimates: list[Estimate]) -> list[Estimate]:
        """Until a challenger has trained, only the safest come into question, so that an early stop has an answer."""
        if self._launches.has_a_challenger or not estimates:
            return estimates
        crash_chances = [self._prospects.crashes.chance(estimate.knobs) for estimate in estimates]
        if not self._launches.all_timed:
            estimates = [e for e, chance in zip(estimates, crash_chances, strict=True) if chance == max(crash_chances)]
        best = self._launches.best
        to_beat = self.model.log_seconds([best.estimate])[0] if best and best.estimate else math.inf
        seconds = self.model.log_seconds(estimates)
        faster = [estimate for estimate, its in zip(estimates, seconds, strict=True) if its < to_beat]
        return [estimate for estimate in faster if self._prospects.gate.chance(estimate) >= _SURE] or estimates

    def _scores(self, estimates: list[Estimate]) -> list[float]:
        gains = self._expected_gains(estimates)
        return [gain * self._prospects.chance(estimate) for gain, estimate in zip(gains, estimates, strict=True)]

    def _expected_gains(self, estimates: list[Estimate]) -> list[float]:
        leader = self._leader()
        if not leader:  # anything that trains is a gain
            log_seconds = self.model.log_seconds(estimates)
            return [math.exp(log_seconds.min() - value) for value in log_seconds]
        means, deviations = self.model.gains(estimates, leader)
        return [expected_gain(mean, deviation) for mean, deviation in zip(means, deviations, strict=True)]

    def _leader(self) -> Estimate | None:
        """Gives the dry run of the trial that should be the fastest, by its own speed and by that of the others."""
        trained = [record.estimate for record in self._launches.fastest() if record.estimate]
        return trained[int(self.model.log_seconds(trained).argmin())] if trained else None

    def _favourite(self) -> Candidate | None:
        """A few noisy trials can teach wrong weights, so the fastest by the uncorrected predictions get a trial too."""
        if self._launches.noise().is_quiet and self._launches.noise().degrees_of_freedom:
            return None
        trained = [record.estimate for record in self._launches.all_timed if record.estimate]
        likely = [estimate for estimate in self._prospects.open() if self._prospects.chance(estimate) > 0.5]
        distinct = {self._space.identity(estimate.knobs): estimate for estimate in trained + likely}
        favourites = sorted(distinct.values(), key=lambda estimate: estimate.step_seconds)[:_FAVOURITES]
        return next(filter(self._prospects.is_new, (estimate.knobs for estimate in favourites)), None)

    def _without_a_dry_run(self) -> Candidate | None:
        """A failed dry run never rejects a candidate: a trial decides."""
        return next(filter(self._prospects.is_new, (knobs for knobs, _ in self._explorer.failed.values())), None)

    def _drawn_blind(self) -> Candidate | None:
        def is_wanted(candidate: Candidate) -> bool:
            self._prospects.check()  # this may be asked about millions
            return self._may_look_at(candidate) and not self._space.why_not(candidate)

        crashes, seed = self._prospects.crashes, study.seed_for(self._space, self._prospects.taken)
        if crashes.has_suspects and not self._launches.all_timed:  # so TPE has nothing to go by
            generator = random.Random(seed)
            draws = (study.any_new(self._space, is_wanted, generator) for _ in range(_DRAWS_AFTER_A_CRASH))
            return max(filter(None, draws), key=crashes.chance, default=None)
        seen = [study.observation_of(record) for record in self._launches.all]
        return study.propose(self._space, seen, is_wanted, seed)

    # Dry runs

    def _look_round(self) -> None:
        space = self._space
        earlier = [space.nearest(space.completed(record.knobs)) for record in self._earlier[:_EARLIER_LEADERS]]
        self._scout.look_round(also=earlier)
        self._has_explored = True

    def _hopes(self, estimates: list[Estimate]) -> list[float]:
        """Gives the log speed of each, a standard deviation above what is expected."""
        leader = self._leader()
        if not leader:
            return list((-self.model.log_seconds(estimates)).tolist())
        means, deviations = self.model.gains(estimates, leader)
        return list((means + deviations).tolist())

    def _dry_runs_share(self) -> float:
        """Gives a wave's cost as a share of a trial's. Where waves run beside trials, one can wait for the next."""
        trial_seconds = statistics.median([record.seconds for record in self._launches.all] or [0])
        if self._has_looked_ahead or not trial_seconds:
            return 1
        return max(_LEAST_SHARE, self._prospects.dry_run_seconds / trial_seconds)

    def _may_look_at(self, candidate: Candidate) -> bool:
        """Compiling takes minutes, so other knobs are tried with it only once it has won."""
        return candidate[COMPILE.name] == self._compiles and self._prospects.is_new(candidate)

    def _compile_that_has_won(self) -> Value:
        values, best = self._space.values[COMPILE.name], self._launches.best
        if best and self._launches.compiles_tried and best.knobs[COMPILE.name] in values:
            return best.knobs[COMPILE.name]
        return values[0]
