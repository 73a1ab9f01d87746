"""What is trained, where that is more than a Hugging Face model's config."""

from typing import Literal

from autotune.spec.data import Candidate, Config, Data
from autotune.spec.facts import ModelFacts

Framework = Literal["trainer", "accelerate", "deepspeed"]


class Lora(Data):
    """The LoRA adapters that are trained in the place of the model's own weights."""

    rank: int
    targets: list[str] = []  # module names; empty for PEFT's defaults


class Factory(Data):
    """The user's functions that make a model, its batches and its loss."""

    name: str
    pickled: str  # the three of them, in base 64
    digest: str  # the same from one Python session to the next, which the pickle is not
    import_paths: list[str]


class Command(Data):
    """The user's training command, as far as it can be read without loading its launcher."""

    launcher: str  # "python" where there is none
    words: list[str]  # after the launcher's name
    environment: dict[str, str]


class Launch(Data):
    """How one rank of the user's script is started, once its launcher is taken away."""

    target: str  # a file, or a module
    is_module: bool = False
    arguments: list[str] = []
    folder: str  # the working directory
    environment: dict[str, str] = {}
    passes_local_rank: bool = False
    gpus: int | None = None  # that the launcher was asked for


class Survey(Data):
    """What the script does when left to itself."""

    framework: Framework
    ds_config: Config  # as the engine got it
    auto_keys: list[str] = []  # that the framework filled in
    facts: ModelFacts
    model: Config = {}  # the Hugging Face config, if our own loop would build the same model from it
    lora: Lora | None = None
    knobs: Candidate = {}  # those outside the config
    pinned: dict[str, str] = {}  # knobs that cannot be changed from outside, and why
    sets_accumulation: bool = False  # the script, and not the config, says when to update
    has_evaluation: bool = False
    has_input_ids: bool = False
    has_tokens: bool = False
    shortest: int | None = None  # of the batches seen, in their second dimension
    longest: int | None = None

    @property
    def absent_knobs(self) -> list[str]:
        """The knobs that no candidate has, because none of their values is the script's."""
        return [name for name in ("attention", "optimizer") if name in self.pinned and name not in self.knobs]

    @property
    def lengths_vary(self) -> bool:
        """Whether the batches that were seen differ in length."""
        return self.shortest != self.longest


class Script(Data):
    """The user's script as a workload: how it is started, and what it does."""

    launch: Launch
    survey: Survey
    is_lean: bool = False  # the survey took as little memory as it could, because the script's own config ran out
    settings: dict[str, str] = {}  # digests of the config files that it names, as they were after the survey
