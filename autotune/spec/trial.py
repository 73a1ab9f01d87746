"""All that a rank needs to run a candidate. It is stored as JSON, so a trial can be repeated with torchrun."""

import copy
from typing import Any

from autotune.spec.data import Candidate, Config, Data, get_key, set_key
from autotune.spec.ds_config import build_config
from autotune.spec.estimate import Estimate
from autotune.spec.facts import DeviceKind, Precision
from autotune.spec.record import Purpose
from autotune.spec.setup import Setup
from autotune.spec.workload import Factory, Lora, Script

# A trial must not report to the user's trackers, or hand itself to DeepSpeed's own autotuner.
OFF_IN_TRIALS = ("tensorboard", "wandb", "comet", "csv_monitor", "autotuning")
_LOW_LOSS_SCALE_POWER = 4
_UPDATES_OF_VARYING_LENGTH = 5


class TrialLength(Data):
    """How long a trial trains, in applied updates."""

    warm_up: int = 2  # Adam's state appears in the first update, so the peak needs a second
    least_timed: int = 3
    most_timed: int = 30
    timed_seconds: float = 1.0  # between the two counts, go on until this long has been timed
    most_accumulation: int | None = None  # runs fewer micro steps per update than the config says
    gathers_weights: bool = False  # once, as for saving
    best_seconds: float | None = None  # per update, of the best trial so far
    margin: float = 0.0  # by which a trial must be slower than that to be stopped

    def is_too_slow(self, timed: list[float]) -> bool:
        if not self.best_seconds or not timed:
            return False
        # One update may be a straggler, or a late compilation, so it needs twice the margin.
        return min(timed) > self.best_seconds * (1 + self.margin * (2 if len(timed) == 1 else 1))

    def is_enough(self, timed: list[float], seconds: float) -> bool:
        return len(timed) >= self.most_timed or (len(timed) >= self.least_timed and seconds >= self.timed_seconds)


class Trial(Data):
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
    generate: int | None = None
    factory: Factory | None = None
    script: Script | None = None

    @classmethod
    def of(cls, setup: Setup, candidate: Candidate, length: TrialLength | None = None, **fields: Any) -> "Trial":
        # A check needs weights and batches of its own, so it runs in our loop.
        script = None if fields.get("purpose") == "check" else setup.script
        return cls(
            model=setup.model,
            seq_len=setup.seq_len,
            precision=setup.precision,
            device=setup.hardware.device,
            gpus=setup.gpus,
            memory_bytes=setup.memory_bytes,
            host_memory_bytes=setup.host_memory_bytes,
            seed=setup.seed,
            knobs=candidate,
            ds_config=build_config(setup, candidate),
            length=_for_script(length or TrialLength(), script),
            lora=setup.lora,
            generate=setup.generate,
            factory=setup.factory,
            script=script,
            **fields,
        )

    @property
    def tokens_per_update(self) -> int:
        return int(self.ds_config["train_batch_size"]) * self.seq_len

    @property
    def accumulation(self) -> int:
        return int(self.ds_config["gradient_accumulation_steps"])

    @property
    def accumulation_run(self) -> int:
        return min(self.accumulation, self.length.most_accumulation or self.accumulation)

    @property
    def micro_steps_left_out(self) -> int:
        return 0 if self.purpose == "survey" else self.accumulation - self.accumulation_run

    def record_fields(self) -> Config:
        return {"knobs": self.knobs, "purpose": self.purpose, "estimate": self.estimate}

    def engine_config(self) -> Config:
        """The config as the trial's engine gets it."""
        config = copy.deepcopy(self.ds_config)
        config["gradient_accumulation_steps"] = self.accumulation_run
        config["train_batch_size"] = self.accumulation_run * int(self.knobs["micro_batch"]) * self.gpus
        for section in OFF_IN_TRIALS:
            config.pop(section, None)
        if not self.script:  # a schedule costs nothing, and its warm-up would keep the weights from changing
            config.pop("scheduler", None)
        if self.precision == "fp16" and not get_key(config, "fp16.loss_scale"):
            # From the usual 2**16, the first updates would all be skipped while the scale comes down.
            set_key(config, "fp16.initial_scale_power", _LOW_LOSS_SCALE_POWER)
        return config


def _for_script(length: TrialLength, script: Script | None) -> TrialLength:
    survey = script.survey if script else None
    if survey and survey.lengths_vary:  # whole updates, and always as many, so that all trials time the same tokens
        timed = dict.fromkeys(("least_timed", "most_timed"), _UPDATES_OF_VARYING_LENGTH)
        return length.model_copy(update=timed | {"most_accumulation": None})
    return length.model_copy(update={"most_accumulation": None}) if survey and survey.sets_accumulation else length
