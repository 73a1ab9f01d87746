"""A job with every blank filled in from the model and the hardware."""

from pydantic import Field

from autotune.spec.cards import Card
from autotune.spec.data import Config, Data
from autotune.spec.facts import Hardware, ModelFacts, Precision
from autotune.spec.workload import Factory, Lora, Script


class Setup(Data):
    model_name: str
    model: Config  # the Hugging Face config; empty for a factory, and for a script's model that we cannot rebuild
    facts: ModelFacts
    hardware: Hardware
    card: Card
    gpus: int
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
    factory: Factory | None = Field(None, exclude=True)  # code, which a result must not carry
    script: Script | None = None
    generate: int | None = None  # tokens that evaluation generates
    absent_knobs: list[str] = []  # that this workload does not have: `attention`, `optimizer` or both

    @property
    def device_batch(self) -> int:
        """Sequences that one device sees in an optimizer step."""
        return self.global_batch // self.gpus

    @property
    def ranks_per_node(self) -> int:
        return min(self.gpus, self.card.per_node)

    @property
    def can_check(self) -> bool:
        """Whether our own loop can train the same model with the same optimizer, as the same-model check must."""
        return bool(self.model or self.factory) and "optimizer" not in self.absent_knobs

    @property
    def on_cpu(self) -> bool:
        return self.hardware.device == "cpu"
