"""What a trial leaves behind."""

import enum
from typing import Literal

from autotune.spec.data import Candidate, Config, Data, Phase
from autotune.spec.estimate import Estimate
from autotune.spec.rates import MeasuredRates
from autotune.spec.workload import Survey

Status = Literal["ok", "oom", "host_oom", "slow", "timeout", "wrong", "invalid", "failed", "interrupted"]
# A repeat is a further launch of a config by the search, which shows the noise or tells two leaders apart.
Purpose = Literal["search", "repeat", "confirm", "check"]
CONFIRMING: tuple[Purpose, ...] = ("confirm", "check")
OUT_OF_MEMORY: tuple[Status, ...] = ("oom", "host_oom")


class FailureKind(enum.Enum):
    """The errors that a rank knows by their class, so that nobody has to read their message."""

    OUT_OF_MEMORY = "out_of_memory"
    DEVICE_BUSY = "device_busy"
    KNOB_IGNORED = "knob_ignored"


class Failure(Data):
    """The error that ended one rank."""

    message: str
    kind: FailureKind | None = None  # None for an error that only its message tells about
    traceback: str = ""
    phase: Phase | None = None
    at: float = 0.0  # Unix time
    device_nearly_full: bool = False


class RankReport(Data):
    """What one rank measured, as far as it got."""

    failure: Failure | None = None
    update_seconds: list[float] = []  # of the timed updates, on the slowest rank
    phase_seconds: dict[Phase, float] = {}  # per timed update
    step_seconds: dict[str, float] = {}  # of an ordinary micro step, the boundary step and the update
    weights_changed: bool | None = None
    training_seconds: float = 0.0  # all steps, timed or not
    losses: list[float | None] = []  # per update; None where it was not finite
    gradient_norms: list[float | None] = []  # per update of a check; None where it could not be measured
    head_gradient_norms: list[float | None] = []
    phase_peak_bytes: dict[Phase, int] = {}
    cap_bytes: int | None = None
    reserved_bytes: int | None = None
    allocator_retries: int | None = None
    host_peak_bytes: int = 0  # resident, with mapped files; for a trial by hand, since a record has its node's reading
    live: Config = {}
    environment: dict[str, str] = {}
    versions: dict[str, str] = {}
    survey: Survey | None = None  # which a survey's rank gives in the place of measurements
    rates: MeasuredRates | None = None  # which is all that a rank gives when it measures its device


class Record(Data):
    """What is known of one trial, over all its ranks. The search decides from these alone."""

    number: int
    knobs: Candidate
    status: Status
    launched: bool = True
    tokens_per_s: float | None = None
    peak_bytes: int | None = None  # after an out-of-memory error, only what was needed up to then
    seconds: float = 0.0
    reason: str | None = None
    log: str | None = None  # of the rank that failed first, within the run folder

    purpose: Purpose = "search"
    broken_op: str | None = None  # the builder of an op that it needed, and that could not be built
    estimate: Estimate | None = None  # from the dry run
    tokens_per_s_spread: float | None = None  # standard deviation over the timed updates
    update_seconds: list[float] = []
    extrapolated: bool = False  # from updates with fewer micro steps
    accumulation: int | None = None  # the micro steps of a whole update
    accumulation_run: int | None = None  # those of them that ran
    tests_the_fit: bool = False  # with as many micro steps as can be afforded, and with the gathering for a save
    step_seconds: dict[str, float] = {}
    phase_seconds: dict[Phase, float] = {}
    training_seconds: float = 0.0
    losses: list[float | None] = []
    gradient_norms: list[float | None] = []  # per update of a check, before clipping and without the loss scale
    head_gradient_norms: list[float | None] = []  # the same, of the output layer's weight alone
    checked_seq_len: int | None = None  # of a check's samples
    checked_updates: int | None = None  # how many of the first losses are a check's
    updates_done: int | None = None  # as far as it got
    is_reference: bool = False  # a check of a plain config that is run only for others to be held to
    peak_phase: Phase | None = None
    phase_peak_bytes: dict[Phase, int] = {}
    cap_bytes: int | None = None  # what tensors may take: the limit, less the memory outside the allocator
    reserved_bytes: int | None = None
    allocator_retries: int | None = None
    host_peak_bytes: int | None = None  # all ranks of the fullest node
    live: Config = {}  # the knobs, as read back from the engine and the model
    environment: dict[str, str] = {}  # thread count and allocator settings
    versions: dict[str, str] = {}
    devices: list[str] = []
    started_at: float | None = None  # Unix time
    failed_at: float | None = None

    @property
    def speed(self) -> float:
        """The tokens per second, or 0 for a trial that has no speed."""
        return self.tokens_per_s or 0.0

    @property
    def finished(self) -> bool:
        """Whether it says something about its candidate. That of an interrupted trial may run again."""
        return self.status != "interrupted"

    @property
    def trained(self) -> bool:
        """Whether it trained properly, however slowly."""
        return self.status in ("ok", "slow")

    @property
    def has_crashed(self) -> bool:
        """Whether it ended in an error or hung, for a cause that we do not know."""
        return self.status in ("failed", "timeout")

    @property
    def confirms(self) -> bool:
        """Whether it was launched after a search had ended."""
        return self.purpose in CONFIRMING

    @property
    def out_of_memory(self) -> bool:
        """Whether the device's memory or the host's ran out."""
        return self.status in OUT_OF_MEMORY
