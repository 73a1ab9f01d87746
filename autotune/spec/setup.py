"""A job with every blank filled in from the model and the hardware."""

from collections.abc import Mapping

from pydantic import Field

from autotune.spec.capabilities import Capabilities
from autotune.spec.data import Candidate, Config, Data, Value
from autotune.spec.facts import Hardware, ModelFacts, Precision
from autotune.spec.gpu import GpuSpec
from autotune.spec.notes import Note, NoteKind
from autotune.spec.optimizers import OPTIMIZER_KNOB
from autotune.spec.parallel import ParallelDims
from autotune.spec.preference import sequences_in_a_sample
from autotune.spec.task import Modelled, Task
from autotune.spec.units import counted
from autotune.spec.workload import Factory, Lora, Recipe, Script


class Setup(Data):
    """Everything about a job that is the same for all of its candidates. It is stored as setup.json."""

    model_name: str
    model: Config  # the Hugging Face config; empty for a factory, and for a script's model that we cannot rebuild
    facts: ModelFacts
    hardware: Hardware
    card: GpuSpec
    gpus: int  # as it is stored; code asks `dims` for the size that it means
    seq_len: int
    global_batch: int
    precision: Precision
    memory_bytes: int | None
    host_memory_bytes: int | None
    base: Config  # with no "auto" left
    base_is_stock: bool
    nvme_path: str | None
    seed: int
    notes: list[str]  # what was assumed on the user's behalf
    assumed_keys: list[str] = []  # of the base config: "auto" there, and only the Trainer's defaults here
    optimizers: list[str] = []  # other algorithms that may be tried
    lora: Lora | None = None
    factory: Factory | None = Field(default=None, exclude=True)  # code, which a result must not carry
    script: Script | None = None
    generate: int | None = None  # tokens that evaluation generates
    absent_knobs: list[str] = []  # that this workload does not have
    python: str | None = None  # the workers' interpreter, unless it is the tuner's
    capabilities: Capabilities = Capabilities()
    layout: Candidate = {}  # the baseline's sequence, tensor and expert parallel sizes; one that it lacks is 1
    base_asks_for_deepcompile: bool = False  # release 0.1.0 did not read that, so its baselines ran without
    widest_replica: int = 1  # the most ranks that the job lets work on the same samples
    task: Task | None = None  # None in a run of release 0.1.0, which trained every model as a language model
    fast_kernels: list[str] = []  # those of the facts' that dry runs assume
    modelled: Modelled = Modelled()  # that of the facts, with what the base config and the hardware add

    @property
    def dims(self) -> ParallelDims:
        """How the ranks share the work in the baseline."""
        return self.dims_of(self.layout)

    def dims_of(self, candidate: Mapping[str, Value]) -> ParallelDims:
        """Gives how the ranks share the work in a candidate."""
        return ParallelDims.of(self.gpus, candidate)

    @property
    def widest_dims(self) -> ParallelDims:
        """A layout with as few replicas as the job allows, and so with the widest choice of micro batches."""
        return ParallelDims(self.gpus, sequence=self.widest_replica)

    @property
    def ranks_per_node(self) -> int:
        """The number of ranks that share one host."""
        return min(self.dims.ranks, self.card.per_node)

    @property
    def spans_nodes(self) -> bool:
        """Whether the ranks are on several hosts."""
        return self.gpus > self.ranks_per_node

    @property
    def trainable_shard(self) -> int:
        """The number of trainable parameters that one rank holds under ZeRO."""
        return self.dims.shard_size(self.facts.trainable_parameters)

    @property
    def value_bytes(self) -> int:
        """The size of one weight or activation, in the job's precision."""
        return 4 if self.precision == "fp32" else 2

    @property
    def tokens_per_update(self) -> int:
        """The number of tokens in an update, which no knob changes."""
        return self.global_batch * sequences_in_a_sample(self.task) * self.seq_len

    @property
    def assumptions(self) -> list[Note]:
        """The setup's notes, with their kind."""
        return [Note(NoteKind.ASSUMPTION, text) for text in self.notes]

    @property
    def recipe(self) -> Recipe | None:
        """The tool, such as LLaMA-Factory, whose settings are all that the user can change."""
        return self.script.survey.recipe if self.script else None

    @property
    def has_scripts_optimizer(self) -> bool:
        """Whether a script trains with an optimizer of its own, which our loop cannot make."""
        return OPTIMIZER_KNOB in self.absent_knobs

    @property
    def can_check(self) -> bool:
        """Whether our own loop can train the same model with the same optimizer, as the same-model check must."""
        return bool(self.model or self.factory) and not self.has_scripts_optimizer

    @property
    def dry_runs_on_other_libraries(self) -> bool:
        """Whether dry runs need the tuner's own libraries, because the user's torch cannot make them."""
        return self.capabilities.cannot_dry_run(self.hardware.device)

    @property
    def on_cpu(self) -> bool:
        """Whether the ranks are CPU processes."""
        return self.hardware.device == "cpu"

    @property
    def device_word(self) -> str:
        """What an answer calls one of the devices."""
        return "CPU rank" if self.on_cpu else "GPU"

    def describe_devices(self) -> str:
        """Names the devices, as in '8 x H100-80GB' or '2 CPU ranks'."""
        if self.on_cpu:
            return counted(self.dims.ranks, self.device_word)
        return f"{self.dims.ranks} x {self.hardware.name}"
