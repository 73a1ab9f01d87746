"""How a Hugging Face model is trained, and the account that an answer gives of what it modelled."""

from typing import Literal

from autotune.spec.data import Config, Data

Objective = Literal["sft", "dpo"]
Quantize = Literal["4bit", "8bit"]


class Task(Data):
    """What a job says about the training of a Hugging Face model, beyond its config and its adapters."""

    objective: Objective = "sft"
    quantize: Quantize | None = None  # None leaves it to the model's `quantization_config`
    images: int | None = None  # in a sample
    image_size: tuple[int, int] | None = None  # width and height
    freeze: list[str] = []
    code: str | None = None  # the Hub id or the folder of the model's own code, where that may run


class Modelled(Data):
    """What an answer is about, in words. Its parts come from several places, and are added up."""

    model_class: str = ""
    objective: str = ""  # such as "next-token loss"
    weights: str = ""  # their format, unless that is the job's precision
    keeps_fp8: bool = False  # in transformers' FP8 layers
    dequantized_from: str = ""  # the `quant_method` of a checkpoint that trains with plain weights
    frozen: list[str] = []  # parts of the model
    assumed: list[str] = []  # such as the images in a sample, or a kernel
    left_out: list[str] = []  # what the job has and the figures lack, so that no answer is a plain "Should fit"
    notes: list[str] = []  # whole sentences, which need not be in the first lines

    def __add__(self, other: "Modelled") -> "Modelled":
        """Joins the lists. Of two texts, the later one holds."""
        fields: Config = {}
        for name, own in self:
            added = getattr(other, name)
            fields[name] = list(dict.fromkeys(own + added)) if isinstance(own, list) else added or own
        return Modelled(**fields)
