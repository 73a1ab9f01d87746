"""What crashes teach. A setting of a crashed trial is suspect until a trial trains with it.

The more crashes with one error share a suspect, the likelier it is the guilty one. Several can be guilty, such as two
stages that use the same broken code.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.registry import KNOBS, describe
from autotune.knobs.space import Space
from autotune.spec.data import Candidate, Value
from autotune.spec.notes import Note, NoteKind
from autotune.spec.record import Record

Setting = tuple[str, Value]  # a knob's name, and the effect of its value

_MAX_CRASHES = 6  # before anything has trained
_CRASHES_THAT_ACQUIT_ALL = 3  # with one error, and no setting in common; two may have a guilty value each
_CHANCE_OF_ONE_ERROR_AGAIN = 0.5  # an error that came once may be a passing fault
_CHANCE_OF_A_KNOWN_ERROR_AGAIN = 0.9
_ODDS_FOR_EACH_CRASH = 4  # by which a suspect that one more crash has is likelier to be guilty
_HOPELESS = 0.05  # a chance
_MAX_NOTES = 3


@dataclass(frozen=True)
class _Crash:
    record: Record
    suspects: set[Setting]


class Crashes:
    """The search's trials that crashed or hung, by their error, and the settings that they cast suspicion on."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._by_error: dict[str, list[_Crash]] = defaultdict(list)
        self._innocent: set[Setting] = set()

    def learn(self, record: Record) -> None:
        """Takes in a search trial that was launched."""
        if record.speed:
            self._innocent.update(self._space.identity(record.knobs))
        elif record.has_crashed:
            error = re.sub(r"\d+", "", record.reason or "")  # ranks, shapes and addresses differ
            self._by_error[error].append(_Crash(record, self._avoidable(record.knobs)))
        for crash in self._all:
            crash.suspects.difference_update(self._innocent)

    @property
    def has_suspects(self) -> bool:
        """Whether any setting is under suspicion."""
        return any(crash.suspects for crash in self._all)

    def chance(self, candidate: Candidate) -> float:
        """Gives a rough chance that a candidate does not crash. It is 0 for one that is not worth a trial."""
        if not self._by_error:
            return 1.0
        chance, settings = 1.0, set(self._space.identity(candidate))
        for crashes in self._by_error.values():
            odds = {setting: _ODDS_FOR_EACH_CRASH**count for setting, count in _counts(crashes).items()}
            again = _CHANCE_OF_A_KNOWN_ERROR_AGAIN if len(crashes) > 1 else _CHANCE_OF_ONE_ERROR_AGAIN
            for suspects in filter(None, (crash.suspects for crash in crashes)):
                guilt = sum(odds[each] for each in suspects & settings) / sum(odds[each] for each in suspects)
                chance *= 1 - again * guilt
        return chance if chance > _HOPELESS else 0.0

    def ways_round(self, candidate: Candidate) -> Iterator[Candidate]:
        """Gives the candidate without any of its suspects, and then without each. It keeps its stage."""
        suspects = dict(_counts(self._all).keys() & set(self._space.identity(candidate)))
        names = [name for name in candidate if name in suspects and name != ZERO_STAGE.name]
        changes = {name: self._other_value(name, candidate) for name in names}
        yield self._space.nearest(candidate | changes)
        for name, value in changes.items():
            yield self._space.nearest(candidate | {name: value})

    def of_the_workload(self, has_no_candidate_left: bool = False) -> Record | None:
        """Gives a crash if no config can be to blame: nothing has trained, and steering round them has not helped."""
        if self._innocent:
            return None
        for crashes in self._by_error.values():
            have_a_suspect_in_common = len(crashes) in _counts(crashes).values()
            acquit_all = len(crashes) >= _CRASHES_THAT_ACQUIT_ALL and not have_a_suspect_in_common
            if acquit_all or (has_no_candidate_left and len(crashes) > 1):
                return crashes[-1].record
        records = [crash.record for crash in self._all]
        return max(records, key=lambda record: record.number) if len(records) >= _MAX_CRASHES else None

    def notes(self) -> list[Note]:
        """Names the likeliest suspects, first those that explain the most crashes."""
        if not self._innocent:
            return []
        groups = [group for crashes in self._by_error.values() for group in _by_suspects(crashes)]
        groups.sort(key=lambda group: -len(group[1]))
        return [Note(NoteKind.NOT_SEARCHED, self._accusation(*group)) for group in groups[:_MAX_NOTES]]

    @property
    def _all(self) -> list[_Crash]:
        return [crash for crashes in self._by_error.values() for crash in crashes]

    def _accusation(self, suspects: set[Setting], records: list[Record]) -> str:
        names = dict(suspects)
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
        """Gives the settings for which the space has another. A minor knob that is off is taken to do no harm."""
        space = self._space
        return {
            (name, effect)
            for name, effect in space.identity(knobs)
            if (KNOBS[name].is_main or effect != KNOBS[name].off_value)
            and any(KNOBS[name].effect(value, space.setup) != effect for value in space.values.get(name, ()))
        }

    def _other_value(self, name: str, candidate: Candidate) -> Value:
        """Prefers a value that has trained, and then the nearest."""
        knob, own = KNOBS[name], candidate[name]
        others = [value for value in self._space.choices(name, candidate) if value != own]
        trained = [value for value in others if (name, knob.effect(value, self._space.setup)) in self._innocent]
        return min(trained or others or [own], key=lambda value: abs(knob.position(value) - knob.position(own)))


def _counts(crashes: list[_Crash]) -> Counter[Setting]:
    return Counter(setting for crash in crashes for setting in crash.suspects)


def _by_suspects(crashes: list[_Crash]) -> Iterator[tuple[set[Setting], list[Record]]]:
    """Splits crashes into few groups, and gives each with the suspects that all in it have."""
    while counts := _counts(crashes):
        commonest = max(sorted(counts, key=str), key=counts.__getitem__)
        explained = [crash for crash in crashes if commonest in crash.suspects]
        yield set.intersection(*(crash.suspects for crash in explained)), [crash.record for crash in explained]
        crashes = [crash for crash in crashes if commonest not in crash.suspects]
