"""What workers find out about the model and the machine, so that the tuner itself never loads torch."""

from typing import Literal

from autotune.spec.data import Data
from autotune.spec.images import Images
from autotune.spec.task import Modelled

DeviceKind = Literal["cpu", "cuda"]
Precision = Literal["bf16", "fp16", "fp32"]
# A matrix is split by its outputs (column), by those of each of its two halves (packed), or by its inputs (row).
# A norm of single heads stays whole, and its gradient is summed. The head and the embedding are split by token.
Split = Literal["column", "packed", "row", "summed", "head", "embedding"]


class ModelFacts(Data):
    """These are the sizes and the abilities of a model, from which the knobs take their values."""

    parameters: int
    trainable_parameters: int
    parameter_sizes: list[int]  # distinct, ascending
    layers: int
    layer_parameters: int  # of the largest layer
    hidden_size: int
    max_positions: int | None
    positions_are_learned: bool  # then no sequence can be longer than max_positions
    attentions: list[str]  # supported by the model, its default first
    can_checkpoint: bool
    can_offload_activations: bool
    expert_blocks: list[str]  # class names
    has_leaf_modules: bool = False  # a script has told stage 3 to gather some modules whole
    attention_heads: int | None = None
    key_value_heads: int | None = None
    query_key_sizes: list[int] | None = None  # of the trainable matrices that Adam-mini splits by head, if known
    batch_length: int | None = None  # in tokens, where the workload brings its own batches; 1 if they hold none
    vocabulary: int | None = None
    experts: int | None = None  # in a layer, for a mixture of experts
    expert_preset: str | None = None  # by which DeepSpeed's AutoEP knows the model
    tensor_splits: dict[str, Split] = {}  # what tensor parallelism does with a module, by the end of its name
    refusals: dict[str, str] = {}  # why the model cannot have a knob switched on, by its name or by "name=value"
    fast_kernels: list[str] = []  # packages that its layers use on a GPU, where they are installed
    media: list[str] = []  # what it takes besides tokens: "images" or "audio"
    images: Images | None = None  # that our own loop puts into each sample
    has_4bit_layers: bool = False  # of bitsandbytes
    lora_targets: list[str] = []  # that we chose, where PEFT has no default or refuses a part of all-linear
    lora_heads: list[str] = []  # that we train in full beside the adapters, where PEFT has no task for the model
    modelled: Modelled = Modelled()

    def refusal(self, knob: str, value: object) -> str | None:
        """Says why the model cannot have this value of a knob, which is not its off value. None means that it can."""
        return self.refusals.get(f"{knob}={value}") or self.refusals.get(knob)


class Hardware(Data):
    """This is what a machine offers to ranks: its devices, its free memory, and the ops that it can build."""

    device: DeviceKind
    name: str
    precisions: list[Precision]  # best first
    free_bytes: int | None  # on the fullest device; None where that is not known
    host_free_bytes: int | None
    can_build_device_ops: bool
    can_build_host_ops: bool
    has_async_io: bool
    has_flash_attention: bool
    has_flash_attention_3: bool = False
    allocator_settings: str = ""  # that the user's variables give torch's GPU allocator
    count: int = 1  # of the devices on one node
    broken_ops: list[str] = []  # builders that were tried, and failed
    capability: float | None = None  # CUDA compute capability
    compiler: str | None = None
    versions: dict[str, str] = {}
    why_no_gpu: str | None = None  # in torch's words
    nvcc_version: str | None = None
    torch_cuda_version: str | None = None  # that torch was built with
    others_bytes: int = 0  # that other processes hold of the fullest GPU
    cores_per_rank: float | None = None
    shared_memory_bytes: int | None = None  # that are free in /dev/shm
