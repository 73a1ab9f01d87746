"""What the tuner knows about one setting."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from autotune.spec.data import Candidate, Config, Value, get_key, set_key
from autotune.spec.estimate import Caveat
from autotune.spec.setup import Setup

if TYPE_CHECKING:
    from autotune.knobs.space import Space

AUTO = "auto"
HOST = "host"  # beside the categories of a device's memory
SET_BY_OUR_CODE = (
    "result.initialize(model) sets it, and so does an export's tuned.prepare_model(model)"  # a user's step
)
Listing = dict[str, list[Value]]  # a space as it is written: each knob's values, where AUTO stands for those that suit
Knobs = Mapping[str, Value]  # a candidate, or the part of one that has been chosen so far


class Knob(abc.ABC):
    """One setting that can be searched. Spaces, configs, advice, reports and exports ask it, and know no names.

    A new knob needs a `name`, a `meaning`, a `default`, `parse` and `auto_values`. All else has a default that is safe
    for a knob which nothing is known about. A knob may depend only on those that come before it in the registry.
    """

    name: str
    meaning: str  # a sentence for the manual and the job's schema
    default: Value | None = None  # None where it depends on the job
    key: str | None = None  # in the DeepSpeed config; a knob without one needs a `ModelPatch` on the workers' side
    stages: tuple[int, ...] = (0, 1, 2, 3)  # under which it applies
    is_inert = False  # DeepSpeed accepts it and does nothing with it
    off_value: Value | None = None  # for a knob that switches something on; it is also off where it does not apply

    # How the search treats it:
    is_ordered = True  # values that lie near each other behave alike
    lean_value: Value | None = None  # needs the least memory without offload; None leaves it as the baseline has it
    leanest_value: Value | None = None  # needs still less memory than that, and costs time
    shows_in_counted_work = False  # two values for which dry runs count the same work are equally fast
    has_predicted_speed = True  # False where only a trial can tell what it gains
    unexplained_speed = 0.02  # a standard deviation: how far it may move the log speed beyond what dry runs predict
    usual_saving = 0.5  # roughly the share of a category that its remedy saves, by which remedies get their turn
    followers: tuple[str, ...] = ()  # later knobs that may have to change when this one does

    # How answers show it:
    is_main = False  # every line and table about a candidate has it
    is_notable = True  # a line has it when it is on, and a table when it varies
    step_order = 1  # steps for the user and lines of an export are listed by this, and then as the knobs are
    applied_with: str | None = None  # the knob whose step sets this one too

    @property
    def title(self) -> str:
        """What a DeepSpeed user calls it, which is its key where the config has one."""
        return self.key or self.name

    # Its values

    @abc.abstractmethod
    def parse(self, value: object) -> Value:
        """Reads a value as a user wrote it, or raises `BadInput`."""

    def parse_in_config(self, value: object) -> object:
        """Checks the value that a DeepSpeed config has at its `key`, and gives it as that config should hold it."""
        return self.parse(value)

    @abc.abstractmethod
    def auto_values(self, setup: Setup) -> Sequence[Value]:
        """Gives the values that are worth trying for a job."""

    def resolve(self, value: Value, setup: Setup) -> Value:
        """Turns a value that is given in terms of the model, such as '2 layers', into a plain one."""
        return value

    def base_value(self, setup: Setup) -> Value | None:
        """Gives the value that the job trains with when nothing sets the knob, or None if it has no such setting."""
        value = get_key(setup.base, self.key, self.default) if self.key else self.default
        return None if value is None else self.resolve(value, setup)

    def value_when_unrecorded(self, setup: Setup) -> Value | None:
        """Gives what a stored record without this knob means. That trial ran before anything could set it."""
        return self.base_value(setup)

    def effect(self, value: Value, setup: Setup) -> Value:
        """Gives something that is equal for values which cannot differ for this job, and so count as one."""
        return value

    def is_on(self, candidate: Knobs) -> bool:
        """Tells whether the candidate switches on what this knob controls."""
        return self.off_value is not None and candidate.get(self.name, self.off_value) != self.off_value

    # When it applies, and when it cannot run

    def applies(self, earlier: Knobs) -> bool:
        """Tells whether the knob is part of a candidate that has these earlier knobs."""
        return earlier["zero_stage"] in self.stages

    def is_moot(self, earlier: Knobs, setup: Setup) -> bool:
        """Tells whether the earlier knobs leave all of its values the same in effect, although it applies."""
        return False

    def why_not(self, value: Value, setup: Setup) -> str | None:
        """Says why no candidate of this job can have the value, and what would work. None means that it can."""
        return None

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        """Says why its value cannot run together with the candidate's other knobs. None means that it can."""
        return None

    # Its place in a space

    def baseline_value(self, baseline: Candidate, is_given: bool, space: "Space") -> Value:
        """Gives the value that the baseline runs with here. `is_given` says that the user named it."""
        return baseline[self.name]

    def settled(self, candidate: Candidate) -> Candidate:
        """Gives the candidate with the value that DeepSpeed would really use beside its other knobs."""
        return candidate

    def expand_auto(self, baseline: Value, setup: Setup) -> list[Value]:
        """Gives what `auto` stands for in a space."""
        return [baseline, *self.auto_values(setup)]

    def listed_values(self, listed: list[Value] | None, baseline: Value, setup: Setup) -> list[Value] | None:
        """Gives the values that the job asks for, from those that its space lists. None keeps the baseline's."""
        return listed

    def make_room_for_pin(self, space: "Space") -> None:  # noqa: B027 (most knobs need nothing here)
        """Leaves out those values of earlier knobs under which this knob's pin could not hold."""

    def leave_out_what_cannot_run(self, space: "Space") -> None:  # noqa: B027
        """Leaves out those values of earlier knobs under which none of this knob's values runs."""

    def choices(self, earlier: Knobs, space: "Space") -> list[Value]:
        """Gives those of the space's values that go with the earlier knobs."""
        return space.values[self.name]

    def has_a_value_that_runs(self, earlier: Knobs, space: "Space") -> bool:
        """Tells whether any of the space's values can run with the earlier knobs."""
        return True

    def why_not_installed(self, space: "Space") -> str | None:
        """Says which package its values need and the machine lacks. Trials need that, and dry runs do not."""
        return None

    # Moving among its values

    def position(self, value: Value) -> float:
        """Orders the values. Words keep the order that they came in."""
        return 0 if isinstance(value, str) else value

    def closest(self, wanted: Value, choices: list[Value], baseline: Value) -> Value:
        """Gives the choice that comes nearest to a value which is not among them."""
        if isinstance(wanted, str):
            return choices[-1]
        return min(choices, key=lambda value: abs(self.position(value) - self.position(wanted)))

    def neighbours(self, value: Value, choices: list[Value], is_towards_speed: bool) -> list[Value]:
        """Gives the choices to try next to `value`, either those that usually buy speed with memory or the others."""
        if not self.is_ordered:
            return [] if is_towards_speed else choices
        next_position = choices.index(value) + (1 if is_towards_speed else -1)
        if not 0 <= next_position < len(choices):
            return []
        return [choices[next_position], choices[-1]]  # the largest shows at once how much there is to gain

    def moderate_value(self, setup: Setup) -> Value | None:
        """Gives a value with most of the speed for little memory, if that is not the lean one."""
        return None

    # Dry runs

    def for_dry_run(self, value: Value) -> tuple[Value, Caveat | None]:
        """Gives the nearest value that can be dry-run, and a caveat if its figures may differ."""
        return value, None

    def in_miniature(self, value: Value, scale: float, setup: Setup) -> Value:
        """Gives the value that does to the model's miniature what this one does to a model `scale` times as deep."""
        return value

    def unseen_work(self, candidate: Knobs) -> object:
        """Gives what tells candidates apart in this knob although dry runs count the same work for them."""
        return None if self.shows_in_counted_work else candidate.get(self.name)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        """Gives, by category of memory or for `HOST`, a value that may shrink it. Advice dry-runs that first."""
        return {}

    # Applying it

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        """Writes the knob into a DeepSpeed config. It is also called for a candidate that lacks the knob."""
        if self.key and self.name in candidate:
            set_key(config, self.key, candidate[self.name])

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        """Says what a user must do, besides using the config, to train with the candidate's value."""
        return []

    def trainer_arguments(self, candidate: Candidate, config: Config, setup: Setup) -> Config | None:
        """Gives the Hugging Face Trainer's arguments that set it, or None if the Trainer has none for it."""
        return None

    def model_code(self, value: Value) -> list[str]:
        """Gives lines of Python that apply the value to `model` in an export. They must import nothing of ours."""
        return []

    def portable_modules(self, value: Value) -> list[str]:
        """Names the files in `training/portable/` whose functions `model_code` calls. An export holds their text."""
        return []

    def environment(self, value: Value) -> dict[str, str]:
        """Gives the variables that a rank must be started with."""
        return {}
