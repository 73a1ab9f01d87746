"""What `estimate` and `plan` answer."""

from typing import Literal

from pydantic import computed_field

from autotune.spec.data import Config, Data
from autotune.spec.estimate import Estimate, Timeline
from autotune.spec.learning_rate import stand_in_rate_keys
from autotune.spec.notes import NoteKind
from autotune.spec.outcome import FORMAT, Effect
from autotune.spec.remedy import Remedy
from autotune.spec.setup import Setup

Ranking = Literal["speed", "cost", "seq_len"]


class Prediction(Estimate):
    """An estimate that has been held against a job's limits."""

    parameters: int
    trainable_parameters: int
    fits: bool | None  # None without a limit
    tight: bool
    allowance_bytes: int
    predicted_step_seconds: float
    predicted_tokens_per_s: float
    ds_config: Config
    outside_config: list[str]
    predicted_step_seconds_range: tuple[float, float] | None = None  # the shortest and the longest to expect
    # These need the job's `tokens`, its `price`, or both.
    hours: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    cost_per_billion_tokens: float | None = None


class EstimateAnswer(Prediction):
    """The prediction for the one config that `estimate` was asked about."""

    format: int = FORMAT
    measured: Literal[False] = False
    setup: Setup
    advice: list[str]  # where it does not fit, is tight, or holds far more than it seems to need
    remedies: list[Remedy] = []  # those of the advice
    notes: list[str]
    note_kinds: list[NoteKind] = []
    tokens: int | None = None  # to train on
    price: float | None = None  # of a GPU hour

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left_out(self) -> list[str]:
        """What the job has and the figures lack. Unless it is empty, `fits` holds only for what was modelled."""
        return _left_out(self.setup, self)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def stand_in_keys(self) -> list[str]:
        """The keys of `ds_config` that hold a learning rate which the user did not choose."""
        return stand_in_rate_keys(self.ds_config, self.setup)


class ComparedGpu(Data):
    """One row of a comparison of GPUs."""

    gpu: str  # the GPU's name
    gpus: int | None  # None if it has no plan, and its count was left open
    status: Literal["ok", "nothing_fits", "cannot_run", "failed", "missing"]
    reason: str | None = None  # why it has no plan
    price: float | None = None
    # These come from its plan.
    seq_len: int | None = None
    first: Prediction | None = None  # of the shortlist
    shortfall: str | None = None  # where nothing fits: the limit, and by how much the closest config is over it
    is_cut_short: bool = False
    folder: str | None = None  # relative to the comparison's own

    @property
    def label(self) -> str:
        """The GPUs in words, such as '8 x H100-80GB'."""
        return f"{self.gpus} x {self.gpu}" if self.gpus else self.gpu


class PlanAnswer(Data):
    """The configs that should fit, by dry runs alone. It is stored as plan.json."""

    format: int = FORMAT
    measured: Literal[False] = False
    status: Literal["ok", "nothing_fits"]
    find: Literal["gpus", "seq_len"] | None = None
    gpus: int
    seq_len: int
    shortlist: list[Prediction]  # the fastest that has room, and then the others by their predicted speed
    closest: Prediction | None  # where nothing fits
    baseline: Prediction | None = None  # None if it is invalid, cannot be dry-run, or the time ran out
    predicted_speed_up: float | None = None  # of the first config, over a baseline that should fit
    effects: list[Effect] = []  # of the first config's knobs
    timeline: Timeline | None = None  # of the first config, or else of the closest
    report: str | None = None  # the path of its page
    dry_runs: int
    is_cut_short: bool = False  # by its deadline, or by a signal
    setup: Setup
    advice: list[str]
    remedies: list[Remedy] = []  # those of the advice
    notes: list[str]
    note_kinds: list[NoteKind] = []
    tokens: int | None = None  # to train on
    price: float | None = None  # of a GPU hour
    # Where several GPUs were asked about. The first leads, and all the fields above are those of its plan.
    comparison: list[ComparedGpu] = []
    ranked_by: Ranking | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left_out(self) -> list[str]:
        """What the job has and the figures of the first config lack, or else those of the closest."""
        return _left_out(self.setup, self.shortlist[0] if self.shortlist else self.closest)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def stand_in_keys(self) -> list[str]:
        """The keys of the first config that hold a learning rate which the user did not choose."""
        return stand_in_rate_keys(self.shortlist[0].ds_config, self.setup) if self.shortlist else []

    @property
    def has_gaps(self) -> bool:
        """Whether something may yet fit on a compared GPU that has no plan."""
        return any(row.status in ("failed", "missing") for row in self.comparison)


def _left_out(setup: Setup, prediction: Prediction | None) -> list[str]:
    caveats = [prediction.caveat] if prediction and prediction.caveat else []
    if prediction and prediction.save_failure:
        caveats.append("the save, which could not be dry-run to its end")
    return [*setup.modelled.left_out, *caveats]
