"""The candidates of one job. What is particular to a knob is left to the knob."""

from collections.abc import Callable, Iterator

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.knob import AUTO, Knob, Knobs, Listing
from autotune.knobs.quantized_weights import check_precision
from autotune.knobs.registry import KNOBS, is_optional, knobs_in, show_value, why_not_together, why_not_value
from autotune.spec.capabilities import Capabilities
from autotune.spec.data import Candidate, Value
from autotune.spec.errors import BadInput
from autotune.spec.notes import Note, NoteKind
from autotune.spec.setup import Setup

Identity = tuple[tuple[str, Value], ...]


class Space:
    """The values that each knob may take, and the baseline that a search starts from."""

    def __init__(self, setup: Setup, listing: Listing, baseline: Candidate, pins: Candidate) -> None:
        """`baseline` is what the user runs outside the base config, and `pins` hold for every other candidate."""
        check_precision(setup)
        self.setup = setup
        self.listing, self.given_baseline, self.given_pins = listing, baseline, pins
        self.notes: list[Note] = []
        self.invalid: list[tuple[Candidate, str]] = []  # a candidate for each reason why some cannot run
        self.can_run = True
        asked_for = {*listing, *baseline, *pins, *setup.layout}
        self.knobs = [knob for name, knob in KNOBS.items() if name in asked_for or not is_optional(name)]
        self._optional_knobs = [knob for knob in self.knobs if is_optional(knob.name)]

        self.pins = self._checked(pins, "set")
        # Unlike `baseline`, this has a value for every knob, also for those that do not apply to it.
        self._usual = self._usual_values(self._checked(baseline, "baseline"))
        self.values = {knob.name: self._values(knob) for knob in knobs_in(self._usual)}
        self.baseline = _applying(self._usual)
        for knob in self.knobs:
            self.baseline = knob.settled(self.baseline)
            knob.make_room_for_pin(self)
        self._note_idle_pins()
        for knob in self.knobs:
            knob.leave_out_what_cannot_run(self)

    def choices(self, name: str, earlier: Knobs) -> list[Value]:
        """Gives a knob's values that make a difference, given the knobs before it. It has none if it does not apply."""
        knob = KNOBS[name]
        if name not in self.values or not knob.applies(earlier):
            return []
        if knob.is_inert and name not in self.pins:
            return []
        if knob.is_moot(earlier, self.setup):
            values, usual = self.values[name], self._usual[name]
            return [usual if usual in values else values[-1]]
        return knob.choices(earlier, self)

    def nearest(self, wanted: Knobs) -> Candidate:
        """Gives the candidate closest to `wanted`. Knobs that it lacks stay close to the baseline."""
        candidate: Candidate = {}
        for name in self.values:
            choices = self.choices(name, candidate)
            if choices:
                candidate[name] = self._closest(name, wanted.get(name, self._usual[name]), choices)
        return candidate

    def candidates(self) -> Iterator[Candidate]:
        """Gives every candidate once. There can be millions."""
        return self._completions({}, list(self.values))

    def neighbours(self, candidate: Candidate, has_room: bool = False) -> Iterator[Candidate]:
        """Gives the candidates one step away in one knob. The steps that usually buy speed with memory come first.

        For a candidate that `has_room`, the steps back are left out.
        """
        for is_towards_speed in (True, False):
            for name, value in candidate.items():
                choices = self.choices(name, candidate)
                is_a_step_back = KNOBS[name].is_ordered and not is_towards_speed
                if value not in choices or (has_room and is_a_step_back):
                    continue
                for other in KNOBS[name].neighbours(value, choices, is_towards_speed):
                    if other != value:
                        yield self.nearest(candidate | {name: other})

    def completed(self, recorded: Candidate) -> Candidate:
        """Gives a record's knobs, with those that were added to the product after the record was made."""
        for knob in self._optional_knobs:
            if knob.name not in recorded and knob.applies(recorded):
                value = knob.value_when_unrecorded(self.setup)
                if value is not None:
                    recorded = recorded | {knob.name: value}
        return recorded

    def identity(self, candidate: Candidate) -> Identity:
        """Gives something that is equal for candidates which cannot differ for this job."""
        candidate = self.completed(candidate)
        return tuple(
            (knob.name, knob.effect(candidate[knob.name], self.setup))
            for knob in knobs_in(candidate)
            if not knob.is_inert and not knob.is_moot(candidate, self.setup)
        )

    def is_baseline(self, candidate: Candidate) -> bool:
        """Tells whether a candidate, or a record's knobs, are the baseline."""
        return self.completed(candidate) == self.baseline

    def obeys_pins(self, candidate: Candidate) -> bool:
        """Tells whether a candidate agrees with `--set`, which the baseline need not."""
        effects = dict(self.identity(candidate))
        for name, pinned in self.pins.items():
            knob = KNOBS[name]
            # A size that does not apply agrees with any pin, but a switch that does not apply is off.
            effect = effects.get(name, knob.off_value)
            if effect is not None and effect != knob.effect(pinned, self.setup):
                return False
        return True

    def why_not(self, candidate: Candidate) -> str | None:
        """Says why this combination cannot run and what would, or gives None."""
        return why_not_together(candidate, self.setup)

    def why_not_value(self, knob: Knob, value: Value) -> str | None:
        """Says why no candidate of this job can have the value, or gives None."""
        return why_not_value(knob.name, value, self.setup)

    def why_not_installed(self) -> str | None:
        """Says which package the trials would need and the machine lacks, or gives None."""
        if not self.setup.hardware.versions:  # the machine is only assumed
            return None
        reasons = (knob.why_not_installed(self) for knob in self.knobs)
        return next(filter(None, reasons), None)

    def missing_package_notes(self) -> list[Note]:
        """Gives the note on a missing package for an answer by dry runs, which did not need it."""
        missing = self.why_not_installed()
        return [Note(NoteKind.MISSING_PACKAGE, f"To train with it: {missing}.")] if missing else []

    # These are for the knobs, as they shape the space.

    def is_free(self, knob: Knob) -> bool:
        """Tells whether the user left it to the tuner which values the knob may take."""
        return knob.name not in self.pins and AUTO in self.listing.get(knob.name, [AUTO])

    def followers_can_run(self, knob: Knob, earlier: Knobs) -> bool:
        """Tells whether every knob that follows `knob` still has a value that runs."""
        followers = [KNOBS[name] for name in knob.followers if name in self.values]
        return all(follower.has_a_value_that_runs(earlier, self) for follower in followers)

    def near_baseline_with(self, changes: Candidate) -> Candidate:
        """Gives a candidate with exactly these values. Unlike `nearest`, it need not be one that can run."""
        rest = {name: self._closest(name, self._usual[name], values) for name, values in self.values.items()}
        return _applying(rest | changes)

    def keep_only(self, knob: Knob, is_kept: Callable[[Value], bool]) -> None:
        """Leaves out some of a knob's values, unless that would be all of them."""
        values = self.values[knob.name]
        self.values[knob.name] = [value for value in values if is_kept(value)] or values

    def note(self, kind: NoteKind, text: str) -> None:
        """Adds a note for the answer."""
        self.notes.append(Note(kind, text))

    def refuse(self, candidate: Candidate, reason: str) -> None:
        """Records that candidates like this one cannot run."""
        self.invalid.append((candidate, reason))
        self.notes.append(cannot_run_note(reason))

    def _checked(self, given: Candidate, option: str) -> Candidate:
        values = {name: KNOBS[name].resolve(value, self.setup) for name, value in given.items()}
        for name, value in values.items():
            reason = why_not_value(name, value, self.setup)
            if reason:
                raise BadInput(f"{option}: {name}={show_value(value)}: {reason}.")
        return values

    def _usual_values(self, given: Candidate) -> Candidate:
        values: Candidate = {}
        for knob in self.knobs:
            value = given.get(knob.name, knob.base_value(self.setup))
            if value is not None and knob.name not in self.setup.absent_knobs:
                values[knob.name] = value
        for knob in knobs_in(values):
            values[knob.name] = knob.baseline_value(values, knob.name in given, self)
        return values

    def _values(self, knob: Knob) -> list[Value]:
        name, usual = knob.name, self._usual[knob.name]
        if knob.is_inert and (name in self.pins or self.listing.get(name)):
            self.note(NoteKind.NOT_SEARCHED, f"{name} is inert in the installed DeepSpeed, so it is not searched.")
        if name in self.pins:
            return [self.pins[name]]
        listed = knob.listed_values(self.listing.get(name), usual, self.setup)
        if listed is None:
            return [usual]
        by_effect: dict[Value, Value] = {}
        for value in self._values_that_run(knob, listed) or [usual]:
            by_effect.setdefault(knob.effect(value, self.setup), value)
        return sorted(by_effect.values(), key=knob.position)

    def _values_that_run(self, knob: Knob, listed: list[Value]) -> list[Value]:
        """Spells out `auto`, and leaves out what cannot run. If that is all that the user listed, it is an error."""
        listed = [knob.resolve(value, self.setup) for value in listed]
        any_runs = any(value == AUTO or not self.why_not_value(knob, value) for value in listed)
        values: list[Value] = []
        for value in listed:
            if value == AUTO:
                suggested = knob.expand_auto(self._usual[knob.name], self.setup)
                values += [each for each in suggested if not self.why_not_value(knob, each)]
                self._note_what_the_libraries_lack(knob, suggested)
                continue
            reason = self.why_not_value(knob, value)
            if not reason:
                values.append(value)
            elif any_runs:
                self.note(NoteKind.NOT_SEARCHED, f"{knob.name}={show_value(value)} is not searched: {reason}.")
            else:
                raise BadInput(f"space: {knob.name}={show_value(value)}: {reason}.")
        return values

    def _note_what_the_libraries_lack(self, knob: Knob, suggested: list[Value]) -> None:
        """`auto` leaves out in silence what the job cannot use. What an upgrade would bring is worth a note."""
        upgraded = self.setup.model_copy(update={"capabilities": Capabilities()})
        for value in suggested:
            reason = self.why_not_value(knob, value)
            if reason and not why_not_value(knob.name, value, upgraded):
                self.note(NoteKind.NOT_SEARCHED, f"{knob.name}={show_value(value)} is not searched: {reason}.")

    def _note_idle_pins(self) -> None:
        searched_stages = self.values[ZERO_STAGE.name]
        for name in self.pins:
            stages = KNOBS[name].stages
            if not any(stage in stages for stage in searched_stages):
                needed = " or ".join(map(str, stages))
                self.note(NoteKind.NO_EFFECT, f"{name} has no effect here: it needs zero_stage {needed}.")

    def _closest(self, name: str, wanted: Value, choices: list[Value]) -> Value:
        return wanted if wanted in choices else KNOBS[name].closest(wanted, choices, self._usual[name])

    def _completions(self, earlier: Candidate, names: list[str]) -> Iterator[Candidate]:
        if not names:
            yield earlier
            return
        name, later = names[0], names[1:]
        choices = self.choices(name, earlier)
        if not choices:
            yield from self._completions(earlier, later)
        for value in choices:
            yield from self._completions(earlier | {name: value}, later)


def cannot_run_note(reason: str) -> Note:
    """Makes the note on a part of the space that cannot run."""
    return Note(NoteKind.NOT_SEARCHED, f"Not searched, because it cannot run: {reason}.")


def _applying(values: Candidate) -> Candidate:
    return {knob.name: values[knob.name] for knob in knobs_in(values) if knob.applies(values) and not knob.is_inert}
