"""What an earlier start of a run found out, and a later one must not lose by being stopped or by failing."""

from autotune.spec.data import Config
from autotune.spec.outcome import Effect, Outcome
from autotune.spec.record import Record
from autotune.spec.stop import StopCause

_FINISHED = ("ok", "nothing_fits")
_NOTE_FIELDS = {"notes", "note_kinds"}


def earlier_effects(earlier: Outcome | None, winner: Record) -> list[Effect]:
    """Gives the effects that an earlier start found, if it had the same winner."""
    if earlier and earlier.best and earlier.best.number == winner.number:
        return earlier.effects
    return []


def is_poorer(outcome: Outcome, earlier: Outcome) -> bool:
    """Tells whether another run of the same job came less far than a finished one."""
    if earlier.status not in _FINISHED:
        return False
    if outcome.status not in _FINISHED:
        return True
    if not earlier.best:
        return False
    return not outcome.best or (earlier.best.confirmed and not outcome.best.confirmed)


def no_poorer_than(earlier: Outcome | None, outcome: Outcome) -> Outcome:
    """Gives the outcome, with whatever it lacks that the earlier one had and that no trial has since refuted."""
    if not earlier:
        return outcome
    kept = _kept_for_a_winner(earlier, outcome) if outcome.best else _kept_without_a_winner(earlier, outcome)
    outcome = outcome.model_copy(update=kept)
    if earlier.status not in _FINISHED or outcome.status != earlier.status or _ran(outcome) != _ran(earlier):
        return outcome
    # No trial was added, so the search ended as it did then, unless it has now found that nothing is left to try.
    if outcome.stop_causes != [StopCause.EXHAUSTED]:
        outcome = outcome.model_copy(update={"reason": earlier.reason, "stop_causes": earlier.stop_causes})
    is_unchanged = outcome.model_dump(exclude=_NOTE_FIELDS) == earlier.model_dump(exclude=_NOTE_FIELDS)
    return earlier if is_unchanged else outcome  # some notes come from dry runs, which this start may not have made


def _kept_for_a_winner(earlier: Outcome, outcome: Outcome) -> Config:
    kept: Config = {}
    if earlier.status == "ok":
        kept["status"] = "ok"
    if earlier.best and outcome.best and earlier.best.number == outcome.best.number:
        kept["timeline"] = outcome.timeline or earlier.timeline
    return kept


def _kept_without_a_winner(earlier: Outcome, outcome: Outcome) -> Config:
    if not earlier.closest or StopCause.NO_WINNER in outcome.stop_causes:
        return {}
    kept: Config = {}
    if earlier.status == "nothing_fits":
        kept["status"] = "nothing_fits"
    if outcome.closest and outcome.closest.number == earlier.closest.number:
        kept["timeline"] = outcome.timeline or earlier.timeline
        kept |= _advice_of(max(outcome, earlier, key=lambda each: len(each.advice)))
    elif earlier.status == "nothing_fits" and (outcome.status != "nothing_fits" or not outcome.advice):
        kept |= {"closest": earlier.closest, "timeline": earlier.timeline, **_advice_of(earlier)}
    return kept


def _advice_of(outcome: Outcome) -> Config:
    return {"advice": outcome.advice, "remedies": outcome.remedies}


def _ran(outcome: Outcome) -> set[int]:
    return {record.number for record in (*outcome.trials, *outcome.confirmation) if record.launched and record.finished}
