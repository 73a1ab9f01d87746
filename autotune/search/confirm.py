"""Runs the finalists and the baseline again, in turns, and picks the winner from those runs alone.

Both the next step and the verdict follow from the records, so a confirmation resumes wherever it was stopped.
"""

import math
import statistics
from dataclasses import dataclass, field

from autotune.search import same_model
from autotune.spec.data import Candidate, Config
from autotune.spec.optimizers import algorithm_of
from autotune.spec.outcome import SpeedUp
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.space import Identity, Space
from autotune.spec.trial import Trial, TrialLength

ROUNDS, MOST_ROUNDS = 3, 5
_FINALISTS = 3
_SECOND_WITHIN, _THIRD_WITHIN = 0.25, 0.05  # of the fastest
_SPARE = 1.3  # for a further finalist, a reference, or rounds that take longer
_WIDEST_TIE = 0.03
_WORTH_MORE_ROUNDS = 1.03
_CHECK = TrialLength(warm_up=1, least_timed=5, most_timed=5, most_accumulation=2)
_CONFIRM = TrialLength(least_timed=2)
_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18)  # by degrees of freedom


@dataclass
class Entrant:
    """A candidate that trained in the search."""

    found: Record
    runs: list[Record] = field(default_factory=list)
    check: Record | None = None
    out: Record | None = None  # its search record, amended with what put it out

    @property
    def log_speeds(self) -> list[float]:
        return [math.log(run.tokens_per_s or 1) for run in self.runs]

    @property
    def log_speed(self) -> float:
        return statistics.fmean(self.log_speeds or [math.log(self.found.tokens_per_s or 1)])

    @property
    def update_rule(self) -> object:
        return same_model.update_rule(self.found.knobs)

    def summary(self) -> Record:
        """The search record, or once confirmed the fullest of its runs with the mean speed of them all."""
        if self.out or not self.runs:
            return self.out or self.found
        fullest = max(self.runs, key=lambda run: run.peak_bytes or 0)
        changes = {
            "number": self.found.number,
            "estimate": self.found.estimate,
            "tokens_per_s": math.exp(self.log_speed),
        }
        return fullest.model_copy(update=changes)

    def put_out(self, by: Record, status: str, reason: str | None) -> None:
        changes: Config = {"status": status, "reason": f"in trial {by.number}, {reason}", "log": by.log}
        if by.out_of_memory:  # it needed at least this much
            peaks = ("peak_bytes", "host_peak_bytes")
            changes |= {name: max(getattr(by, name) or 0, getattr(self.found, name) or 0) for name in peaks}
            changes["peak_phase"] = by.peak_phase
        self.out = self.found.model_copy(update=changes)


class Confirmation:
    def __init__(self, space: Space, records: list[Record]) -> None:
        self._space, self._precision = space, space.setup.precision
        searched = [record for record in records if record.purpose == "search" and record.launched and record.finished]
        self.entrants: dict[Identity, Entrant] = {
            space.identity(record.knobs): Entrant(record)
            for record in sorted(searched, key=lambda record: -(record.tokens_per_s or 0))
            if record.tokens_per_s
        }
        search_ended = max((entrant.found.number for entrant in self.entrants.values()), default=0)
        for record in records:
            if record.purpose != "search" and record.finished:
                self._enter(self.entrants[space.identity(record.knobs)], record, search_ended)
        self.baseline = self.entrants.get(space.identity(space.baseline))
        rules = {entrant.update_rule for entrant in self.entrants.values()}
        self._references = {rule: self._compare_losses(rule) for rule in rules}
        self.finalists = self._finalists()
        is_running = self.baseline and not self.baseline.out
        self._field = self.finalists + ([self.baseline] if self.baseline and is_running else [])

    def next_trial(self) -> Trial | None:
        """The fit comes first, then the losses, then the interval, in case the time runs out."""
        if not (field := self._field):
            return None
        due = min(field, key=lambda entrant: len(entrant.runs))
        if due.runs and (unchecked := self._unchecked()):
            return check_trial(self._space.setup, unchecked.found.knobs)
        if len(due.runs) >= self._rounds_wanted():
            return None
        waiting = [entrant for entrant in field if len(entrant.runs) == len(due.runs)]
        due = waiting[-(len(due.runs) % 2)]  # every other round runs backwards, so that a drift favours no one
        length = _CONFIRM.model_copy(update={"gathers_weights": not due.runs})
        return Trial.of(self._space.setup, due.found.knobs, length, purpose="confirm")

    def winner(self) -> Entrant | None:
        baseline = self.baseline if self.baseline in self._field else None
        may_stay = baseline if baseline and self._space.obeys_pins(baseline.found.knobs) else None
        # A confirmed fit is worth more than a faster trial.
        contenders = [entrant for entrant in self.finalists if entrant.runs] or self.finalists
        if may_stay:
            contenders = [entrant for entrant in contenders if self._clearly_beats(entrant, may_stay)]
        if not contenders:
            return may_stay
        fastest = max(contenders, key=lambda entrant: entrant.log_speed)
        tie = min(_WIDEST_TIE, self._uncertainty(fastest, fastest) or 0)
        tied = [entrant for entrant in contenders if entrant.log_speed >= fastest.log_speed - tie]
        return min(tied, key=lambda entrant: (self._changes_algorithm(entrant), entrant.summary().peak_bytes or 0))

    def speed_up(self, entrant: Entrant) -> SpeedUp | None:
        baseline = self.baseline
        if (
            not baseline
            or baseline.out
            or baseline is entrant
            or (width := self._uncertainty(entrant, baseline)) is None
        ):
            return None
        gain, runs = entrant.log_speed - baseline.log_speed, min(len(entrant.runs), len(baseline.runs))
        return SpeedUp(ratio=math.exp(gain), low=math.exp(gain - width), high=math.exp(gain + width), rounds=runs)

    def same_model(self, entrant: Entrant) -> str | None:
        """Why it is known to train the same model. None if that was not checked."""
        reference = self._references[entrant.update_rule]
        if not reference or not entrant.check or entrant.check.status != "ok":
            return None
        peers = self._by_plainness(entrant.update_rule)
        agreeing = [e for e in peers if e.check and e.check.status == "ok" and not e.out and e is not entrant]
        other = reference if reference is not entrant else next(iter(agreeing), None)
        return f"its loss falls as that of trial {other.found.number} does, from the same weights" if other else None

    def between_runs(self) -> tuple[float, int]:
        """The deviation of a log speed from run to run, pooled over the field, and its degrees of freedom."""
        repeated = [entrant.log_speeds for entrant in self._field if len(entrant.runs) > 1]
        freedom = sum(len(speeds) - 1 for speeds in repeated)
        squares = sum(statistics.variance(speeds) * (len(speeds) - 1) for speeds in repeated)
        return math.sqrt(squares / max(1, freedom)), freedom

    def _enter(self, entrant: Entrant, record: Record, search_ended: int) -> None:
        if record.purpose == "check":
            entrant.check = record
        if record.status == "wrong" or (record.purpose == "confirm" and record.status != "ok"):
            entrant.put_out(record, record.status, record.reason)
        elif record.purpose == "confirm" and record.number > search_ended:  # older ones ran beside other finalists
            entrant.runs.append(record)

    def _changes_algorithm(self, entrant: Entrant) -> bool:
        return algorithm_of(entrant.found.knobs.get("optimizer")) != algorithm_of(self._space.baseline.get("optimizer"))

    def _compare_losses(self, rule: object) -> Entrant | None:
        checked = [(entrant, entrant.check) for entrant in self._by_plainness(rule) if entrant.check]
        usable = [(entrant, check) for entrant, check in checked if same_model.can_be_reference(check, self._precision)]
        if not usable:
            return None
        reference, expected = usable[0]
        expected = expected.model_copy(update={"number": reference.found.number})
        for entrant, check in checked:
            if check.status == "ok" and (reason := same_model.disagreement(check, expected, self._precision)):
                entrant.put_out(check, "wrong", reason)
        return reference

    def _by_plainness(self, rule: object) -> list[Entrant]:
        peers = [entrant for entrant in self.entrants.values() if entrant.update_rule == rule]
        return sorted(peers, key=lambda e: (same_model.plainness(e.found), e is not self.baseline))

    def _unchecked(self) -> Entrant | None:
        # A check of the baseline's rule says nothing about a finalist that has another.
        rules = dict.fromkeys(entrant.update_rule for entrant in self.finalists or self._field)
        return next(filter(None, map(self._unchecked_of, rules)), None)

    def _unchecked_of(self, rule: object) -> Entrant | None:
        if len(plain := self._by_plainness(rule)) < 2 or not self._space.setup.can_check:
            return None
        wanted = [entrant for entrant in self._field if entrant.update_rule == rule]
        if len(wanted) == 1 or same_model.plainness(plain[0].found) < min(
            same_model.plainness(e.found) for e in wanted
        ):
            wanted.append(next(entrant for entrant in plain if entrant not in wanted))
        return next((entrant for entrant in wanted if not entrant.check), None)

    def _finalists(self) -> list[Entrant]:
        standing = [e for e in self.entrants.values() if not e.out and self._space.obeys_pins(e.found.knobs)]
        if not standing:
            return []
        top = standing[0].found.tokens_per_s or 0
        others = [entrant for entrant in standing if entrant is not self.baseline][:_FINALISTS]
        margins = (_SECOND_WITHIN, _SECOND_WITHIN, _THIRD_WITHIN)
        return [
            e for e, margin in zip(others, margins, strict=False) if (e.found.tokens_per_s or 0) >= top * (1 - margin)
        ]

    def _rounds_wanted(self) -> int:
        if len(self._field) == 1:
            return 1
        speed_ups = [speed_up for entrant in self.finalists if (speed_up := self.speed_up(entrant))]
        best = max(speed_ups, key=lambda speed_up: speed_up.ratio, default=None)
        return MOST_ROUNDS if best and best.low <= 1 and best.ratio > _WORTH_MORE_ROUNDS else ROUNDS

    def _clearly_beats(self, entrant: Entrant, baseline: Entrant) -> bool:
        if speed_up := self.speed_up(entrant):
            return speed_up.low > 1
        if entrant.runs and baseline.runs and entrant.log_speed <= baseline.log_speed:
            return False
        # Cut short before there was an interval: the spread within the search's trials must do.
        ours, theirs = entrant.found, baseline.found
        spread = math.hypot(ours.tokens_per_s_spread or 0, theirs.tokens_per_s_spread or 0)
        return (ours.tokens_per_s or 0) - spread > (theirs.tokens_per_s or 0)

    def _uncertainty(self, one: Entrant, other: Entrant) -> float | None:
        """Half the 95% interval of the difference in log speed."""
        if min(len(one.runs), len(other.runs)) < 2:
            return None
        deviation, freedom = self.between_runs()
        student = _STUDENT_95[min(freedom, len(_STUDENT_95)) - 1]
        return student * deviation * math.sqrt(1 / len(one.runs) + 1 / len(other.runs))


def standing_confirmation(space: Space, records: list[Record]) -> Confirmation:
    """A search that goes on after its confirmation keeps that answer, until it has been confirmed as fully again."""
    latest = Confirmation(space, records)
    if not latest.next_trial():
        return latest
    search_ended = max(record.number for record in records if record.purpose == "search" and record.tokens_per_s)
    ends = [record.number for record in records if record.purpose != "search" and record.number < search_ended]
    if not ends:
        return latest
    earlier = standing_confirmation(space, [record for record in records if record.number <= max(ends)])
    winner = None if earlier.next_trial() else earlier.winner()
    return earlier if winner and not latest.entrants[space.identity(winner.found.knobs)].out else latest


def check_trial(setup: Setup, knobs: Candidate) -> Trial:
    """A few updates on one repeated batch. The fit is not in question here, so there is no limit."""
    return Trial.of(setup, knobs, _CHECK, purpose="check").model_copy(update={"memory_bytes": None})


def seconds_to_confirm(space: Space, records: list[Record]) -> float:
    """Roughly, if the search ended with these records."""
    confirmation = Confirmation(space, records)
    total = 0.0
    for entrant in filter(None, (*confirmation.finalists, confirmation.baseline)):
        found, update = entrant.found, statistics.median(entrant.found.update_seconds)
        timed = max(_CONFIRM.least_timed * update, _CONFIRM.timed_seconds)
        total += ROUNDS * (found.seconds - found.training_seconds + _CONFIRM.warm_up * update + timed) + found.seconds
    return _SPARE * total
