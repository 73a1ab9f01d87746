"""What one dry rank is asked, and what it answers."""

from autotune.spec.data import Data, Phase
from autotune.spec.estimate import Saver, SaveStep, Timeline, Work
from autotune.spec.trace import Trace
from autotune.spec.trial import Trial

Stretch = Phase | SaveStep  # a phase of training, or a step of the save


class Miniature(Data):
    """How many times as much the whole model has, of what the model of a request has only a share of."""

    scale: float  # layers, and vocabulary
    bucket_scale: float  # of gradients that are reduced at once
    prefetch_scale: float  # of parameters that are gathered ahead
    reuse_scale: float  # of those that are kept for the backward pass


class DryRequest(Data):
    """A request asks for a dry run of one rank of a trial."""

    trial: Trial
    rank: int
    ranks_per_node: int
    capability: float  # the CUDA compute capability, which decides the kernels
    shortcuts: bool = True  # off only to prove that they change nothing
    miniature: Miniature | None = None
    fast_kernels: list[str] = []  # as in `Setup`
    saver: Saver | None = None  # None leaves it to the trial's workload


class ScaledMemory(Data):
    """The memory that the whole model should hold, by its miniature."""

    phase_peak_bytes: dict[Phase, int]
    made_of: dict[str, int]


class HostPeak(Data):
    """What a rank holds on the host at the fullest moment of a stretch, by category."""

    own: dict[str, int]
    others: dict[str, int]  # the same without what only rank 0 holds


class DryRank(Data):
    """This is the memory that one rank held in a dry run, and the work that it did."""

    phase_peak_bytes: dict[Phase, int]
    made_of: dict[str, int]  # at the peak, by category. On CPU ranks that is the peak of training
    host: dict[Stretch, HostPeak]  # for a miniature, those of the whole model
    saver: Saver
    save_failure: str | None
    micro_steps: list[Work]  # of its last update
    update: Work
    other_ranks: list[int]  # that may be fuller than this one
    timeline: Timeline
    trace: Trace | None  # up to the save. CPU ranks have neither streams nor a caching allocator
    scaled: ScaledMemory | None = None  # for a miniature
