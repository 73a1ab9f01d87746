"""All that a rank needs to run a candidate. It is stored as JSON, so a trial can be repeated with torchrun."""

import copy

from autotune.spec.data import Candidate, Config, Data, get_key, set_key
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY, ZERO
from autotune.spec.estimate import Estimate
from autotune.spec.facts import DeviceKind, Precision
from autotune.spec.images import Images
from autotune.spec.parallel import ParallelDims
from autotune.spec.preference import sequences_in_a_sample
from autotune.spec.record import CONFIRMING, Purpose
from autotune.spec.task import Task
from autotune.spec.workload import Factory, Lora, Script, SurveyedBatch

# A trial must not report to the user's trackers, or hand itself to DeepSpeed's own autotuner.
OFF_IN_TRIALS = ("tensorboard", "wandb", "comet", "csv_monitor", "autotuning")
CHECK_ACCUMULATION = 2  # the fewest micro steps with which a fault in accumulating shows
NORM_KEY = "compute_grad_norm"  # of ZeRO's section; a check needs the norm
# From fp16's usual loss scale of 2**16, the first updates would all be skipped while the scale comes down.
_LOW_LOSS_SCALE_POWER = 4


class TrialLength(Data):
    """How long a trial trains, in applied updates."""

    warm_up: int = 2  # Adam's state appears in the first update, so the peak needs a second
    least_timed: int = 3
    most_timed: int = 30
    timed_seconds: float = 1.0  # between the two counts, go on until this long has been timed
    ample_seconds: float | None = None  # this long is enough, however few updates it took
    most_accumulation: int | None = None  # runs fewer micro steps per update than the config says
    checked_updates: int = 0  # the first of the warm-up, which make the same-model check in a trial that is then timed
    gathers_weights: bool = False  # once, as for saving
    best_seconds: float | None = None  # per update, of the best trial so far
    margin: float = 0.0  # by which a trial must be slower than that to be stopped

    def is_too_slow(self, timed: list[float]) -> bool:
        """Tells whether the updates that were timed so far show that the trial cannot beat the best."""
        if not self.best_seconds or not timed:
            return False
        # One update may be a straggler, or a late compilation, so it needs twice the margin.
        margin = 2 * self.margin if len(timed) == 1 else self.margin
        return min(timed) > self.best_seconds * (1 + margin)

    def is_enough(self, timed: list[float], seconds: float) -> bool:
        """Tells whether these updates, which took `seconds` together, are all that the trial needs to time."""
        if len(timed) >= self.most_timed:
            return True
        if self.ample_seconds and seconds >= self.ample_seconds:
            return True
        return len(timed) >= self.least_timed and seconds >= self.timed_seconds


class Trial(Data):
    """One candidate with the workload that it trains, the devices that it gets, and how long it runs."""

    model: Config
    seq_len: int
    precision: Precision
    device: DeviceKind
    gpus: int
    memory_bytes: int | None
    host_memory_bytes: int | None
    seed: int
    knobs: Candidate
    ds_config: Config
    length: TrialLength = TrialLength()
    purpose: Purpose = "search"
    estimate: Estimate | None = None
    lora: Lora | None = None
    task: Task | None = None  # as in `Setup`
    images: Images | None = None  # as in `ModelFacts`
    generate: int | None = None
    factory: Factory | None = None
    script: Script | None = None
    replay: SurveyedBatch | None = None  # what our own loop trains on, where it stands in for a script
    rows_per_sample: int = 1  # for our own loop, where it stands in for a script whose samples are pairs
    is_reference: bool = False  # a check of a plain config that is run only for others to be held to

    @property
    def confirms(self) -> bool:
        """Whether it is launched after a search has ended."""
        return self.purpose in CONFIRMING

    @property
    def dims(self) -> ParallelDims:
        """How the ranks share the work."""
        return ParallelDims.of(self.gpus, self.knobs)

    @property
    def is_check(self) -> bool:
        """Whether it is a same-model check and nothing else."""
        return self.purpose == "check"

    @property
    def has_check(self) -> bool:
        """Whether it must start and train alike under every config, so that losses can be compared."""
        return self.is_check or self.length.checked_updates > 0

    @property
    def checked_updates(self) -> int:
        """The number of updates, from the first on, that belong to the check."""
        return self.length.warm_up + self.length.most_timed if self.is_check else self.length.checked_updates

    @property
    def zero_stage(self) -> int:
        """The config's ZeRO stage."""
        return int(get_key(self.ds_config, f"{ZERO}.stage", 0))

    @property
    def micro_batch(self) -> int:
        """The samples of one replica in one forward pass."""
        return int(self.ds_config[MICRO_BATCH_KEY])

    @property
    def tokens_per_update(self) -> int:
        """The tokens of a whole update, over all replicas."""
        tokens_in_a_sample = sequences_in_a_sample(self.task) * self.seq_len
        return self.dims.tokens_per_update(self.micro_batch, self.accumulation, tokens_in_a_sample)

    @property
    def accumulation(self) -> int:
        """The micro steps of a whole update."""
        return int(self.ds_config[ACCUMULATION_KEY])

    @property
    def accumulation_run(self) -> int:
        """The micro steps that the trial really runs in an update."""
        if self.is_check:
            return self.check_accumulation
        return min(self.accumulation, self.length.most_accumulation or self.accumulation)

    @property
    def check_accumulation(self) -> int:
        """The micro steps in an update of a check."""
        most = self.length.most_accumulation if self.is_check else CHECK_ACCUMULATION
        steps = min(self.accumulation, most or self.accumulation)
        if steps * self.dims.data % self.check_samples:
            return steps + 1  # or one of the samples would weigh more than the other
        return steps

    @property
    def check_samples(self) -> int:
        """The number of different samples in a check. With two, a gradient that is not reduced shows."""
        return min(2, self.gpus)

    def samples_to_check(self, rank: int) -> list[int]:
        """Gives the number of the sample that fills each of a rank's micro batches, in every update of a check.

        All samples fill equally many, so the update's mean loss and gradient are the same under every config.
        """
        steps = self.check_accumulation
        first = rank // self.dims.replica * steps
        return [position * self.check_samples // (self.dims.data * steps) for position in range(first, first + steps)]

    def check_seed(self, sample: int) -> int:
        """Gives the seed of one of a check's samples."""
        return ParallelDims(self.check_samples).sample_seed(self.seed, sample)

    @property
    def micro_steps_left_out(self) -> int:
        """The micro steps of an update whose time is extrapolated."""
        return max(0, self.accumulation - self.accumulation_run)

    def record_fields(self) -> Config:
        """Gives the fields that a `Record` takes over from its trial."""
        fields: Config = {"knobs": self.knobs, "purpose": self.purpose, "estimate": self.estimate}
        fields |= {"accumulation": self.accumulation, "accumulation_run": self.accumulation_run}
        fields["tests_the_fit"] = self.length.gathers_weights
        if self.has_check:
            fields |= {"checked_seq_len": self.seq_len, "is_reference": self.is_reference}
            fields["checked_updates"] = self.checked_updates
        return fields

    def engine_config(self) -> Config:
        """Gives the config as the trial's engine gets it."""
        config = copy.deepcopy(self.ds_config)
        config[ACCUMULATION_KEY] = self.accumulation_run
        if GLOBAL_BATCH_KEY in config:  # which it is not where several ranks work on one sample
            config[GLOBAL_BATCH_KEY] = self.dims.global_batch(self.micro_batch, self.accumulation_run)
        for section in OFF_IN_TRIALS:
            config.pop(section, None)
        if not self.script:  # a schedule costs nothing, and its warm-up would keep the weights from changing
            config.pop("scheduler", None)
        if self.has_check:
            config.get(ZERO, {}).pop(NORM_KEY, None)  # it is on by default
        if self.precision == "fp16" and not get_key(config, "fp16.loss_scale"):
            set_key(config, "fp16.initial_scale_power", _LOW_LOSS_SCALE_POWER)
        return config
