"""How a run ended: the content of result.json."""

from typing import Literal

from pydantic import computed_field

from autotune.spec.data import Candidate, Config, Data, Value
from autotune.spec.estimate import Timeline
from autotune.spec.learning_rate import stand_in_rate_keys
from autotune.spec.notes import NoteKind
from autotune.spec.record import Record
from autotune.spec.remedy import Remedy
from autotune.spec.setup import Setup
from autotune.spec.stop import StopCause

FORMAT = 1
RunStatus = Literal["ok", "nothing_fits", "interrupted", "failed"]


class Best(Record):
    """The winner's record, with all that is needed to train with it."""

    ds_config: Config
    outside_config: list[str]  # what the user must set besides
    confirmed: bool  # at the real accumulation count
    fit_shown_at: int | None = None  # the most micro steps of an update with which it has run
    same_model: str  # the evidence, or "not checked"


class SpeedUp(Data):
    """The winner's speed over the baseline's, with its 95% interval, from runs after the search."""

    ratio: float
    low: float
    high: float
    rounds: int


class Effect(Data):
    """What the winner's value for one knob gains or costs, against another value."""

    knob: str
    value: Value
    against: Value
    basis: Literal["measured", "predicted"]
    speed_ratio: float
    is_clear: bool  # of the speed ratio: further from 1 than the noise explains
    extra_bytes: int
    other_fits: bool


class Closest(Data):
    """The trial that missed the limit by the least, in a run where nothing fits."""

    number: int
    knobs: Candidate
    where: Literal["device", "host"]
    needed_bytes: int
    missed_by_bytes: int


class Outcome(Data):
    """A run's answer, and the records that it rests on."""

    format: int = FORMAT
    status: RunStatus
    reason: str  # why the search ended
    stop_causes: list[StopCause] = []
    best: Best | None = None
    baseline: Record | None = None
    speed_up: SpeedUp | None = None
    effects: list[Effect] = []
    front: list[int] = []  # numbers of the trials on the speed-memory front
    closest: Closest | None = None  # where nothing fits
    advice: list[str] = []
    remedies: list[Remedy] = []  # those of the advice
    timeline: Timeline | None = None  # of the winner, or else of the closest
    trials: list[Record] = []
    confirmation: list[Record] = []  # all other launches: repeats, confirming runs and checks
    setup: Setup | None = None  # None if the run ended before the model and the hardware were known
    notes: list[str] = []
    note_kinds: list[NoteKind] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left_out(self) -> list[str]:
        """What the job has, and its trials or its dry runs lack."""
        return self.setup.modelled.left_out if self.setup else []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def stand_in_keys(self) -> list[str]:
        """The keys of the best config that hold a learning rate which the user did not choose."""
        return stand_in_rate_keys(self.best.ds_config, self.setup) if self.best and self.setup else []
