"""What is trained, where that is more than a Hugging Face model's config."""

from typing import Literal

from pydantic import Field

from autotune.spec.data import Candidate, Config, Data
from autotune.spec.facts import ModelFacts
from autotune.spec.parallel import SEQUENCE_PARALLEL, TENSOR_PARALLEL

Framework = Literal["trainer", "accelerate", "deepspeed"]
Recipe = Literal["llama-factory", "axolotl", "swift"]  # tools on top of the Trainer, whose users write no code
DryRoute = Literal["script", "replay"]  # dry runs run the script itself, or give one of its batches to our own loop

# Besides the names of launchers, a command's `launcher` may be one of these.
NO_LAUNCHER = "python"
WRAPPER = "wrapper"  # any other program, which must be started to see what it launches


class Lora(Data):
    """The LoRA adapters that are trained in the place of the model's own weights."""

    rank: int
    targets: list[str] = []  # module names; empty for PEFT's defaults
    options: Config = {}  # of a script's adapters: the arguments of its LoraConfig, such as lora_alpha


class Factory(Data):
    """The user's functions that make a model, its batches and its loss."""

    name: str
    pickled: str  # the three of them, in base 64
    digest: str  # the same from one Python session to the next, which the pickle is not
    import_paths: list[str]


class Command(Data):
    """The user's training command, as far as it can be read without loading its launcher."""

    launcher: str
    program: str  # its first word
    words: list[str]  # after the launcher's name
    environment: dict[str, str]
    folder: str
    # Where it is the launch that a wrapper came to:
    caught_words: list[str] = []  # all of them
    line: list[str] = []  # the words of the first Python program on the way to it
    gpus: int | None = None  # the ranks, where the words do not tell
    secrets: dict[str, str] = Field(default={}, exclude=True)  # variables such as HF_TOKEN


class Origin(Data):
    """How the user starts the training, which is what an export changes."""

    words: list[str]  # as they were typed
    folder: str
    caught_words: list[str] = []  # as in `Command`
    line: list[str] = []


class Launch(Data):
    """How one rank of the user's script is started, once its launcher is taken away."""

    target: str  # a file, or a module
    is_module: bool = False
    arguments: list[str] = []
    folder: str  # the working directory
    environment: dict[str, str] = {}
    passes_local_rank: bool = False
    gpus: int | None = None  # that the launcher was asked for
    visible_gpus: str | None = None  # that the command chose, as a CUDA_VISIBLE_DEVICES
    accelerate_file: str | None = None  # the config that `accelerate launch` read
    # A run's folder gets shared, so it holds only the names of the tokens that a command sets.
    secrets: dict[str, str] = Field(default={}, exclude=True)
    secret_names: list[str] = []


class SurveyedTensor(Data):
    """One tensor of a batch, without the user's data: every ordinary token is the same one."""

    shape: list[int]
    dtype: str
    steps: list[tuple[int, int]] = []  # each difference between integers in a row, and how often it repeats


class SurveyedBatch(Data):
    """The arguments of one of a script's forward passes."""

    tensors: dict[str, SurveyedTensor]
    switches: dict[str, bool] = {}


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
    in_own_code: list[str] = []  # knobs whose value the script has by other code than ours, which must not be added
    sets_accumulation: bool = False  # the script, and not the config, says when to update
    has_evaluation: bool = False
    has_input_ids: bool = False
    has_tokens: bool = False
    shortest: int | None = None  # of the batches seen, in their second dimension
    longest: int | None = None
    length_limit: int | None = None  # at which the script cuts its rows
    length_limit_name: str | None = None  # such as max_length
    longest_row: int | None = None  # of the whole data set, where that can be read
    rows_per_sample: int = 1  # 2 where a sample is a pair of answers
    samples_per_row: int = 1  # more where a micro batch is flattened into one row; lengths are those of a sample
    slices: int = 1  # into which its own sequence parallelism cuts a row, before the engine gets one of them
    variables: dict[str, str] = {}  # that it sets for the allocator and NCCL
    options: list[str] = []  # that its command line takes, without their dashes
    has_no_config: bool = False  # of its own for DeepSpeed, so that it was given ours
    checkpoints_in_code: bool = False  # and not by the Trainer's argument
    recipe: Recipe | None = None
    trl_trainer: str | None = None  # the class of TRL's that it trains with, such as SFTTrainer
    padding_share: float | None = None  # of the batches seen on all ranks, where they have attention masks
    batch: SurveyedBatch | None = None
    generates_in_evaluation: bool = False

    @property
    def absent_knobs(self) -> list[str]:
        """The knobs that no candidate has, because none of their values is the script's."""
        return [name for name in ("attention", "optimizer") if name in self.pinned and name not in self.knobs]

    def has_other_replicas(self, knobs: Candidate) -> bool:
        """Tells whether a candidate's sequence or tensor parallel size differs from the script's."""
        return any(knobs.get(name, 1) != self.knobs.get(name, 1) for name in (SEQUENCE_PARALLEL, TENSOR_PARALLEL))

    def needs_shared_batches(self, knobs: Candidate) -> bool:
        """Tells whether a candidate has ranks share their batches otherwise than the script's data loader does."""
        has_replicas = any(knobs.get(name, 1) != 1 for name in (SEQUENCE_PARALLEL, TENSOR_PARALLEL))
        return has_replicas and self.has_other_replicas(knobs)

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
    origin: Origin | None = None  # release 0.1.0 did not store it
    # Where there is no route, dry runs rebuild the model in our own loop if they can, as those of 0.1.0 did.
    dry_route: DryRoute | None = None
    why_not_dry: str | None = None  # what went wrong when the script itself was dry-run
    stretches_batches: bool = False  # its data loader's batches can be brought to the full length, for its own loss
