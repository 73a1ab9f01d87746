"""What crashes teach: a knob's value is suspect if all crashes with one error have it, and no trial that trained."""

import re
from collections import defaultdict
from collections.abc import Iterator

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.registry import KNOBS, describe
from autotune.knobs.space import Space
from autotune.spec.data import Candidate, Value
from autotune.spec.notes import Note, NoteKind
from autotune.spec.record import Record

Setting = tuple[str, Value]  # a knob's name, and the effect of its value

_MAX_CRASHES = 6  # before anything has trained
_WEIGHT_OF_ONE_CRASH = 0.5  # which may be a passing fault
_MAX_NOTES = 3


class Crashes:
    """The search's trials that crashed or hung, by their error, and the settings that they cast suspicion on."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._by_error: dict[str, list[Record]] = defaultdict(list)
        self._innocent: set[Setting] = set()
        self._suspects: dict[str, set[Setting]] = {}

    def learn(self, record: Record) -> None:
        """Takes in a search trial that was launched."""
        if record.speed:
            self._innocent.update(self._space.identity(record.knobs))
        elif record.has_crashed:
            error = re.sub(r"\d+", "", record.reason or "")  # ranks, shapes and addresses differ
            self._by_error[error].append(record)
            shared = self._suspects.get(error, self._avoidable(record.knobs))
            self._suspects[error] = shared & set(self._space.identity(record.knobs))
        for suspects in self._suspects.values():
            suspects -= self._innocent

    @property
    def has_suspects(self) -> bool:
        """Whether any setting is under suspicion."""
        return any(self._suspects.values())

    def chance(self, candidate: Candidate) -> float:
        """Gives a rough chance that a candidate does not crash. Each suspect is as likely to be the guilty one."""
        chance = 1.0
        for error, suspects in self._suspects.items():
            if suspects:
                share = len(suspects.intersection(self._space.identity(candidate))) / len(suspects)
                chance *= 1 - share * (1 if len(self._by_error[error]) > 1 else _WEIGHT_OF_ONE_CRASH)
        return chance

    def ways_round(self, candidate: Candidate) -> Iterator[Candidate]:
        """Gives the candidate without any of its suspects, and then without each. It keeps its stage."""
        suspects = set().union(*self._suspects.values()).intersection(self._space.identity(candidate))
        names = [name for name in candidate if name in dict(suspects) and name != ZERO_STAGE.name]
        changes = {name: self._other_value(name, candidate) for name in names}
        yield self._space.nearest(candidate | changes)
        for name, value in changes.items():
            yield self._space.nearest(candidate | {name: value})

    def of_the_workload(self) -> Record | None:
        """Gives a crash if no config can be to blame: nothing has trained, and no suspect is left or too many crash."""
        if self._innocent:
            return None
        crashed = [record for records in self._by_error.values() for record in records if record.status == "failed"]
        for error, records in self._by_error.items():
            if len(records) > 1 and not self._suspects[error] and records[-1].status == "failed":
                return records[-1]
        return max(crashed, key=lambda record: record.number) if len(crashed) >= _MAX_CRASHES else None

    def notes(self) -> list[Note]:
        """Names the suspects."""
        errors = [error for error, suspects in self._suspects.items() if suspects and self._innocent]
        errors.sort(key=lambda error: -len(self._by_error[error]))
        return [Note(NoteKind.NOT_SEARCHED, self._accusation(error)) for error in errors[:_MAX_NOTES]]

    def _accusation(self, error: str) -> str:
        records, names = self._by_error[error], dict(self._suspects[error])
        knobs = {name: value for name, value in self._space.completed(records[0].knobs).items() if name in names}
        if ZERO_STAGE.name in knobs:  # its own knobs are suspect only because no other stage has them
            knobs = {name: value for name, value in knobs.items() if KNOBS[name].stages == ZERO_STAGE.stages}
        numbers = ", ".join(str(record.number) for record in records)
        trials = f"Trials {numbers}" if len(records) > 1 else f"Trial {numbers}"
        suspect = describe(knobs) if len(knobs) == 1 else f"one of {describe(knobs)}"
        return (
            f"The search steered round {suspect}, with which nothing has trained. "
            f"{trials} had that, and ended with: {records[-1].reason} (see {records[-1].log})"
        )

    def _avoidable(self, knobs: Candidate) -> set[Setting]:
        """Gives the settings for which the space has another. A knob that is off is taken to do no harm."""
        space = self._space
        return {
            (name, effect)
            for name, effect in space.identity(knobs)
            if effect != KNOBS[name].off_value
            and any(KNOBS[name].effect(value, space.setup) != effect for value in space.values.get(name, ()))
        }

    def _other_value(self, name: str, candidate: Candidate) -> Value:
        """Prefers a value that has trained, and then the nearest."""
        knob, own = KNOBS[name], candidate[name]
        others = [value for value in self._space.choices(name, candidate) if value != own]
        trained = [value for value in others if (name, knob.effect(value, self._space.setup)) in self._innocent]
        return min(trained or others or [own], key=lambda value: abs(knob.position(value) - knob.position(own)))
