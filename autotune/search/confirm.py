"""Runs the search's leader and the baseline again, in turns, until it is clear which of them is the answer.

Both the next launch and the verdict follow from the records, so a confirmation resumes wherever it was stopped.
"""

import math

from autotune.knobs.space import Identity, Space
from autotune.search import lengths, same_model
from autotune.search.checks import Checks
from autotune.search.contender import Contender
from autotune.search.duel import Duel
from autotune.search.ranking import WIDEST_TIE, Ranking
from autotune.spec.outcome import SpeedUp
from autotune.spec.record import Record
from autotune.spec.trial import Trial

USUAL_ALLOWANCE = 600.0  # the seconds for which one launch may train, where no deadline says
BEYOND_DOUBT = 8  # a gain of this many times the noise usually shows in three launches
_LAUNCHES_IF_QUIET = 5
_MAX_LAUNCHES = 10
_MAX_CHALLENGERS = 3  # each is a new chance of a false win
_TIE = 0.015  # in log speed; a smaller gain is not worth a launch
_CLEAR_WITHOUT_AN_INTERVAL = 2.75  # standard errors: the best of many single trials is seldom that lucky


class Confirmation:
    """The state of a run's confirmation, as its records show it."""

    def __init__(self, space: Space, records: list[Record]) -> None:
        self._space = space
        trained = [record for record in records if record.purpose == "search" and record.finished and record.speed]
        self.contenders: dict[Identity, Contender] = {
            space.identity(record.knobs): Contender(record) for record in sorted(trained, key=lambda r: -r.speed)
        }
        self.baseline = self.contenders.get(space.identity(space.baseline))
        search_ended = last_choice(space, records)
        for record in records:
            if record.purpose != "search" and record.finished and not record.is_reference:
                self._enter(record, search_ended)
        rules = {contender.update_rule for contender in self.contenders.values()}
        self._checks = {rule: self._checks_of(rule, records) for rule in rules}
        self._standing = [contender for contender in self.contenders.values() if not contender.out]
        self.ranking = Ranking(space, list(self.contenders.values()))
        self.challenger = self._choose_challenger()

    # The verdict

    def winner(self) -> Contender | None:
        """Gives the answer so far. The user's own config stays unless it is clearly beaten."""
        baseline = self._rival if self._rival and self._space.obeys_pins(self._rival.found.knobs) else None
        sound = [challenger for challenger in self._challengers if not challenger.is_in_doubt]
        if not baseline:
            # A fit that has been tested is worth more than a faster trial.
            firmest = [challenger for challenger in sound if challenger.had_its_fit_tested] or sound
            return self.challenger if not firmest or self.challenger in firmest else self.ranking.best(firmest)
        victors = [each for each in sound if each.fresh and self._duel(each, baseline).is_won]
        if victors:
            return self.ranking.best(victors)
        leader = self.challenger if self.challenger in sound else None
        return leader if leader and self._seems_to_beat(leader, baseline) else baseline

    def speed_up(self, contender: Contender) -> SpeedUp | None:
        """Gives the contender's speed-up over the baseline, once both have run often enough for an interval."""
        if not self._rival or self._rival is contender:
            return None
        return self._duel(contender, self._rival).speed_up()

    def same_model(self, contender: Contender) -> str | None:
        """Says why the contender is known to train the same model, or gives None if that was not checked."""
        return self._checks[contender.update_rule].evidence(contender)

    def firmness(self) -> tuple[bool, bool, bool]:
        """Gives what the winner rests on, to compare by: a proof of its fit, an interval, and a check of its loss."""
        winner = self.winner()
        if not winner:
            return False, False, False
        return winner.is_confirmed, bool(self.speed_up(winner)), bool(self.same_model(winner))

    # What is still to run

    def next_trial(self, allowance: float = USUAL_ALLOWANCE) -> Trial | None:
        """Gives the next launch, or None once the confirmation is complete."""
        return next(iter(self.wanted(allowance)), None)

    def wanted(self, allowance: float = USUAL_ALLOWANCE) -> list[Trial]:
        """Gives the launches that would help now, the most urgent first. A fit's test may train for `allowance` s."""
        winner = self.winner()
        if not winner:
            return []
        wanted = []
        challenger, rival = self.challenger, self._rival
        if challenger and rival and self._is_undecided(duel := self._duel(challenger, rival)):
            wanted.append(self._launch(duel.due, self._may_win(duel), allowance))
        elif challenger and not rival and challenger is not winner:  # it has overtaken one whose fit was tested
            wanted.append(self._launch(challenger, True, allowance))
        if self._needs_a_fit_test(winner, allowance) and not any(_tests_fit_of(trial, winner) for trial in wanted):
            wanted.append(self._launch(winner, True, allowance))
        check = self._checks[winner.update_rule].next_trial(self._to_check(winner))
        return [*wanted, check] if check else wanted

    def _is_undecided(self, duel: Duel) -> bool:
        launches = sum(len(contender.fresh) for contender in self.contenders.values())
        if not self._space.obeys_pins(duel.baseline.found.knobs):  # it cannot win, and is only compared with
            return not duel.speed_up()
        if duel.is_won_early or launches >= _MAX_LAUNCHES:
            return False
        noise, gain = self.ranking.noise, duel.challenger.mean_of_all - duel.baseline.mean_of_all
        if noise.is_quiet and launches >= _LAUNCHES_IF_QUIET and duel.speed_up():
            return False
        return gain > max(_TIE, noise.deviation)  # even the most launches would not show less

    def _may_win(self, duel: Duel) -> bool:
        """Tells whether the one whose turn it is may well be the answer, so that its fit is in question."""
        if duel.due is duel.challenger:
            return True
        is_close = self.ranking.gain(duel.challenger, duel.baseline) < BEYOND_DOUBT * self.ranking.noise.deviation
        return is_close and self._space.obeys_pins(duel.baseline.found.knobs)

    def _needs_a_fit_test(self, contender: Contender, allowance: float) -> bool:
        if not contender.had_its_fit_tested:
            return True
        # A later start may have the time for the real count.
        is_affordable = not lengths.fit_trial(self._space.setup, contender.found, allowance).micro_steps_left_out
        return not contender.is_confirmed and is_affordable

    def _launch(self, contender: Contender, may_win: bool, allowance: float) -> Trial:
        """Makes one launch serve as much as it can of the fit, the timing and the check."""
        setup, found = self._space.setup, contender.found
        needs_check = self._checks[contender.update_rule].could_ride_along(contender)
        trial = lengths.timing_trial(setup, found)
        is_whole = not trial.micro_steps_left_out
        if (may_win or is_whole) and self._needs_a_fit_test(contender, allowance):
            trial = lengths.fit_trial(setup, found, math.inf if is_whole else allowance)
        return (needs_check and lengths.with_check(trial)) or trial

    def _to_check(self, winner: Contender) -> list[Contender]:
        """Gives the winner, and another that is as good as checked already, if there is one."""
        peers = [each for each in self._standing if each is not winner and each.update_rule == winner.update_rule]
        checked = [peer for peer in peers if any(check.status == "ok" for check in peer.checks)]
        return [winner, *checked[:1]]

    # Who takes part

    @property
    def _rival(self) -> Contender | None:
        """The baseline, if there is one to compare with."""
        return self.baseline if self.baseline and not self.baseline.out else None

    @property
    def _challengers(self) -> list[Contender]:
        others = [contender for contender in self._standing if contender is not self.baseline]
        return [contender for contender in others if self._space.obeys_pins(contender.found.knobs)]

    def _choose_challenger(self) -> Contender | None:
        """The leader keeps its place until its runs show that another should be clearly faster."""
        challengers = self._challengers
        tried = [challenger for challenger in challengers if challenger.fresh]
        if not tried:
            return self.ranking.best(challengers) if challengers else None
        current = max(tried, key=lambda challenger: challenger.fresh[-1].number)
        best = self.ranking.best(challengers if len(tried) < _MAX_CHALLENGERS else tried)
        is_overtaken = self.ranking.gain(best, current) > max(WIDEST_TIE, self.ranking.noise.deviation)
        return best if is_overtaken else current

    def _duel(self, challenger: Contender, baseline: Contender) -> Duel:
        others = [each for each in self.contenders.values() if each.fresh and each not in (challenger, baseline)]
        return Duel(challenger, baseline, others)

    def _seems_to_beat(self, challenger: Contender, baseline: Contender) -> bool:
        """Decides for a run that was cut short before there was an interval."""
        if self.speed_up(challenger) or challenger.log_speed <= baseline.log_speed:
            return False
        error = self.ranking.noise.deviation * math.sqrt(1 / len(challenger.launches) + 1 / len(baseline.launches))
        return challenger.mean_of_all - baseline.mean_of_all > _CLEAR_WITHOUT_AN_INTERVAL * error

    def _enter(self, record: Record, search_ended: int) -> None:
        contender = self.contenders.get(self._space.identity(record.knobs))
        if not contender:  # its record from the search was lost
            return
        if record.purpose == "check" or (record.checked_updates and record.status == "ok"):
            contender.checks.append(record)
        if record.status == "wrong":
            contender.put_out(record, record.status, record.reason)
        elif record.purpose == "check":
            return
        elif record.status != "ok":
            contender.take_in_failure(record)
        else:
            contender.later.append(record)
            if record.number > search_ended:
                contender.fresh.append(record)

    def _checks_of(self, rule: object, records: list[Record]) -> Checks:
        peers = [contender for contender in self.contenders.values() if contender.update_rule == rule]
        attempts = [record for record in records if record.is_reference and record.finished]
        return Checks(self._space, peers, [each for each in attempts if same_model.update_rule(each.knobs) == rule])


def _tests_fit_of(trial: Trial, contender: Contender) -> bool:
    return trial.length.gathers_weights and trial.knobs == contender.found.knobs


def last_choice(space: Space, records: list[Record]) -> int:
    """Gives the number of the last launch by which the search chose among challengers."""

    def is_a_choice(record: Record) -> bool:
        return record.purpose == "search" or (record.purpose == "repeat" and not space.is_baseline(record.knobs))

    return max((record.number for record in records if record.speed and is_a_choice(record)), default=0)


def standing_confirmation(space: Space, records: list[Record]) -> Confirmation:
    """Gives the confirmation that the answer rests on.

    A search that goes on after its confirmation keeps that answer, until it has been confirmed as fully again.
    """
    latest = Confirmation(space, records)
    if not latest.next_trial():
        return latest
    search_ended = last_choice(space, records)
    before = [record.number for record in records if record.confirms and record.number < search_ended]
    if not before:
        return latest
    earlier = standing_confirmation(space, [record for record in records if record.number <= max(before)])
    winner = earlier.winner()
    if not winner or latest.contenders[space.identity(winner.found.knobs)].out:
        return latest
    is_complete = not earlier.next_trial()
    return earlier if is_complete or earlier.firmness() > latest.firmness() else latest
