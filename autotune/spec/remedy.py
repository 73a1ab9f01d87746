"""Advice that has been dry-run."""

from autotune.spec.data import Candidate, Config, Data


class Remedy(Data):
    """A change that saves memory, with the figures of its dry run."""

    # What is changed:
    knobs: Candidate = {}
    job: Config = {}  # keys of the job, such as gpus or lora_rank
    ds_config: Config = {}  # settings of the base config that no knob has, by their dotted keys
    changes_training: bool = False  # another model is learned
    # What comes of it:
    least_memory_bytes: int
    host_peak_bytes: int
    saved_bytes: int  # of the least memory; it is negative where the device takes over from the host
    saved_host_bytes: int
    fits: bool | None  # None without a limit
    tight: bool
    speed_ratio: float  # predicted tokens a second, over those without the change
    is_rough: bool = False  # only the model's miniature was dry-run
    caveat: str | None = None
