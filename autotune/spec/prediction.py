"""What `estimate` and `plan` answer."""

from typing import Literal

from autotune.spec import fit
from autotune.spec.data import Config, Data
from autotune.spec.ds_config import build_config
from autotune.spec.estimate import Estimate, Timeline
from autotune.spec.outcome import FORMAT, Effect
from autotune.spec.outside_config import outside_config
from autotune.spec.setup import Setup


class Prediction(Estimate):
    """An estimate, held against a job's limits."""

    parameters: int
    trainable_parameters: int
    fits: bool | None  # None without a limit
    tight: bool
    allowance_bytes: int
    predicted_step_seconds: float
    predicted_tokens_per_s: float
    ds_config: Config
    outside_config: list[str]

    @classmethod
    def of(cls, estimate: Estimate, setup: Setup) -> "Prediction":
        config = build_config(setup, estimate.knobs)
        return cls(
            **dict(estimate),
            parameters=setup.facts.parameters,
            trainable_parameters=setup.facts.trainable_parameters,
            fits=fit.share_of_limit(estimate, setup) <= 1 if setup.memory_bytes or setup.host_memory_bytes else None,
            tight=fit.is_tight(estimate, setup),
            allowance_bytes=fit.allowance(estimate, setup),
            predicted_step_seconds=estimate.step_seconds,
            predicted_tokens_per_s=setup.global_batch * setup.seq_len / estimate.step_seconds,
            ds_config=config,
            outside_config=outside_config(estimate.knobs, config, {}),
        )


class EstimateAnswer(Prediction):
    format: int = FORMAT
    measured: Literal[False] = False
    setup: Setup
    advice: list[str]  # where it does not fit
    notes: list[str]


class PlanAnswer(Data):
    format: int = FORMAT
    measured: Literal[False] = False
    status: Literal["ok", "nothing_fits"]
    find: Literal["gpus", "seq_len"] | None = None
    gpus: int
    seq_len: int
    shortlist: list[Prediction]  # predicted fastest first
    closest: Prediction | None  # where nothing fits
    baseline: Prediction | None = None  # None if it is invalid, cannot be dry-run, or the time ran out
    predicted_speed_up: float | None = None  # of the first config, over a baseline that should fit
    effects: list[Effect] = []  # of the first config's knobs
    timeline: Timeline | None = None  # of the first config, or else of the closest
    report: str | None = None  # the path of its page
    dry_runs: int
    setup: Setup
    advice: list[str]
    notes: list[str]
