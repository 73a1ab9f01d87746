"""Finds the figures of a GPU that a job names or describes, or that is present."""

from typing import Annotated

from pydantic import BeforeValidator, Field, ValidationError

from autotune.predict.gpu_names import gpus_named, gpus_of_the_model, model_of, split_count
from autotune.predict.gpu_table import GPUS
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, plain_word, suggest
from autotune.spec.facts import Hardware
from autotune.spec.gpu import GpuSpec
from autotune.spec.limits import MAX_GPUS, MAX_NAME_BYTES, check_length
from autotune.spec.units import parse_size

__all__ = ["CPU_RANK", "GPUS", "parse_gpu", "spec_of", "split_count", "stand_in_for"]

_FOR_UNKNOWN_GPUS = GPUS["A100-80GB"]
_WITHOUT_A_USUAL_SIZE = ("a100", "v100")
_MOST_MEMORY = 1.1  # of the table's; switching ECC off frees a sixteenth, and more than that makes another card
# Rough rates for one CPU rank. They only order the first trials, which then correct them. All ranks share a node.
CPU_RANK = GpuSpec(
    name="CPU", memory=0, tflops=0.2, fp32_tflops=0.1, memory_gb_per_s=10, link_gb_per_s=1, per_node=1 << 20
)


class _DescribedGpu(GpuSpec):
    """A job file describes a GPU like this, with its memory as a size such as '48GiB'."""

    name: str = Field(default=GpuSpec.model_fields["name"].default, max_length=MAX_NAME_BYTES)
    memory: Annotated[int, BeforeValidator(parse_size)]
    per_node: int = Field(default=GpuSpec.model_fields["per_node"].default, ge=1, le=MAX_GPUS)


def parse_gpu(given: object) -> GpuSpec:
    """Reads a GPU's name, or a job file's description of one. A count in the name is checked, and left to the job."""
    if isinstance(given, dict):
        return _described({plain_word(key): value for key, value in given.items()})
    check_length(str(given), MAX_NAME_BYTES)
    name, count = split_count(str(given))
    found = gpus_named(name)
    if not found:
        raise BadInput(f"'{given}' is not a known GPU. {_advice(name)} A job file can describe another.")
    if len(found) > 1 and model_of(found[0]) in _WITHOUT_A_USUAL_SIZE:
        raise BadInput(f"'{name}' comes in several sizes. Give {' or '.join(gpu.name for gpu in found)}.")
    if count is not None and not 1 <= count <= MAX_GPUS:
        raise BadInput(f"'{given}' counts {count} GPUs. Give 1 to {MAX_GPUS}, like 8x{found[0].name}.")
    return found[0]


def spec_of(hardware: Hardware) -> GpuSpec:
    """Gives the figures of hardware that is present. An unknown GPU keeps its name, with the rates of a stand-in."""
    if hardware.device == "cpu":
        return CPU_RANK
    gpu = _recognised(hardware)
    if not gpu:
        stand_in = _nearest(hardware.name)
        gpu = stand_in.model_copy(update={"name": hardware.name, "memory": hardware.free_bytes or stand_in.memory})
    return gpu.model_copy(update={"capability": hardware.capability or gpu.capability})


def stand_in_for(hardware: Hardware) -> GpuSpec | None:
    """Gives the card whose rates `spec_of` borrows for an unknown GPU, or None if the hardware is known."""
    return None if hardware.device == "cpu" or _recognised(hardware) else _nearest(hardware.name)


def _recognised(hardware: Hardware) -> GpuSpec | None:
    """A driver gives some cards of different sizes the same name, so the free memory must suit the card too."""
    free_bytes = hardware.free_bytes or 0
    large_enough = [gpu for gpu in gpus_named(hardware.name) if free_bytes <= gpu.memory * _MOST_MEMORY]
    return min(large_enough, key=lambda gpu: gpu.memory, default=None)


def _nearest(name: str) -> GpuSpec:
    return next(iter(gpus_of_the_model(name)), _FOR_UNKNOWN_GPUS)


def _advice(name: str) -> str:
    if "mig" in plain_word(name).split("_"):
        return "A MIG slice has only a part of its GPU's memory and speed."
    relatives = gpus_of_the_model(name)
    if relatives:
        return f"Of that model we know only {', '.join(gpu.name for gpu in relatives)}."
    return suggest(name, GPUS)


def _described(description: Config) -> GpuSpec:
    try:
        return GpuSpec(**dict(_DescribedGpu(**description)))
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0]
        problem = first.get("ctx", {}).get("error", f"{first['msg']}.")
        hint = suggest(key, GpuSpec.model_fields) if first["type"] == "extra_forbidden" else ""
        raise BadInput(f"{key}: {problem} {hint}") from None
