"""What is trained, beyond a Hugging Face model's config."""

from autotune.spec.data import Data


class Lora(Data):
    rank: int
    targets: list[str] = []  # module names; empty for PEFT's defaults
