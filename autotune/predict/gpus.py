"""The GPUs that `--gpu` knows. docs/dry-runs.md names the sources."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, ValidationError

from autotune.spec.data import Config
from autotune.spec.errors import BadInput, plain_word, suggest
from autotune.spec.facts import Hardware
from autotune.spec.gpu import GpuSpec
from autotune.spec.limits import MAX_GPUS, MAX_NAME_BYTES, check_length
from autotune.spec.units import GIB, parse_size


def _gpu(
    name: str,
    usable_gib: float,
    tflops: float,
    fp32_tflops: float,
    memory_gb_per_s: float,
    link_gb_per_s: float,
    host_gb_per_s: float,
    capability: float,
) -> GpuSpec:
    return GpuSpec(
        name=name,
        memory=int(usable_gib * GIB),
        tflops=tflops,
        fp32_tflops=fp32_tflops,
        memory_gb_per_s=memory_gb_per_s,
        link_gb_per_s=link_gb_per_s,
        host_gb_per_s=host_gb_per_s,
        capability=capability,
    )


# `GpuSpec` explains the columns. Among the kinds of one GPU, the lesser comes later.
# fmt: off
_TABLE = (
    #    name          usable_gib  tflops  fp32_tflops  memory_gb_per_s  link_gb_per_s  host_gb_per_s  capability
    _gpu("B200",              178,   2250,          80,            8000,           900,            64,       10.0),
    _gpu("H200",              139,    989,          67,            4800,           450,            64,        9.0),
    _gpu("H100-80GB",          79,    989,          67,            3350,           450,            64,        9.0),
    _gpu("H100-PCIe",          79,    756,          51,            2000,            64,            64,        9.0),
    _gpu("A100-80GB",          79,    312,        19.5,            2039,           300,            32,        8.0),
    _gpu("A100-40GB",        39.3,    312,        19.5,            1555,           300,            32,        8.0),
    _gpu("L40S",             44.3,    362,        91.6,             864,            32,            32,        8.9),
    _gpu("A40",              44.3,  149.7,        37.4,             696,            32,            32,        8.6),
    _gpu("RTX-A6000",        47.4,  154.8,        38.7,             768,            32,            32,        8.6),
    _gpu("A10",                22,    125,        31.2,             600,            32,            32,        8.6),
    _gpu("L4",                 22,    121,        30.3,             300,            32,            32,        8.9),
    _gpu("V100-32GB",        31.7,    125,        15.7,             900,           150,            16,        7.0),
    _gpu("V100-16GB",        15.7,    125,        15.7,             900,           150,            16,        7.0),
    _gpu("T4",               14.5,     65,         8.1,             300,            16,            16,        7.5),
    _gpu("RTX-4090",         23.5,  165.2,        82.6,            1008,            32,            32,        8.9),
    _gpu("RTX-3090",         23.5,     71,        35.6,             936,            32,            32,        8.6),
    _gpu("RTX-3080",          9.7,   59.5,        29.8,             760,            32,            32,        8.6),
    _gpu("MI300X",            191,   1307,       163.4,            5300,           448,            64,        9.0),
    _gpu("MI210",            63.9,    181,        45.3,            1600,            32,            32,        9.0),
)
# fmt: on
GPUS = {gpu.name: gpu for gpu in _TABLE}
_FOR_UNKNOWN_GPUS = GPUS["A100-80GB"]
# Rough rates for one CPU rank. They only order the first trials, which then correct them. All ranks share a node.
CPU_RANK = GpuSpec(
    name="CPU", memory=0, tflops=0.2, fp32_tflops=0.1, memory_gb_per_s=10, link_gb_per_s=1, per_node=1 << 20
)
_SOCKETS = {"sxm4", "sxm5"}  # the table's names leave these out


class _DescribedGpu(GpuSpec):
    """A job file describes a GPU like this, with its memory as a size such as '48GiB'."""

    name: str = Field(default=GpuSpec.model_fields["name"].default, max_length=MAX_NAME_BYTES)
    memory: Annotated[int, BeforeValidator(parse_size)]
    per_node: int = Field(default=GpuSpec.model_fields["per_node"].default, ge=1, le=MAX_GPUS)


def parse_gpu(given: object) -> GpuSpec:
    """Reads a GPU's name, or a job file's description of one that is not in the table."""
    if isinstance(given, dict):
        return _described({plain_word(key): value for key, value in given.items()})
    check_length(str(given), MAX_NAME_BYTES)
    found = _gpus_named(str(given))
    if not found:
        raise BadInput(f"'{given}' is not a known card. {suggest(given, GPUS)} A job file can describe another.")
    if len(found) > 1:
        raise BadInput(f"'{given}' comes in several sizes. Give {' or '.join(gpu.name for gpu in found)}.")
    return found[0]


def spec_of(hardware: Hardware) -> GpuSpec:
    """Gives the rates of hardware that is present. An unknown GPU gets an A100's."""
    if hardware.device == "cpu":
        return CPU_RANK
    words = _words(hardware.name)
    matching = [gpu for gpu in _TABLE if _words(gpu.name) <= words]
    if not matching:  # the driver's name may lack the size
        matching = [gpu for gpu in _TABLE if gpu.name.split("-")[0].lower() in words]
    gpu = matching[-1] if matching else _FOR_UNKNOWN_GPUS
    return gpu.model_copy(update={"capability": hardware.capability or gpu.capability})


def _words(name: str) -> set[str]:
    """Gives the words that tell GPUs apart: 'NVIDIA A100-SXM4-80GB' has a100, sxm4 and 80gb."""
    spaced = re.sub(r"rtx(?=\w)", "rtx ", name.lower())
    return set(re.findall(r"[a-z]*\d+[a-z]*|pcie", spaced))


def _gpus_named(name: str) -> list[GpuSpec]:
    """Gives the GPU of exactly this name, or else those whose names only add a size to it."""
    wanted = _words(name)
    if not wanted:
        return []
    exact = [gpu for gpu in _TABLE if _words(gpu.name) == wanted - _SOCKETS]
    return exact or [gpu for gpu in _TABLE if _words(gpu.name) - {"pcie"} > wanted]


def _described(description: Config) -> GpuSpec:
    try:
        return GpuSpec(**dict(_DescribedGpu(**description)))
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0]
        problem = first.get("ctx", {}).get("error", f"{first['msg']}.")
        hint = suggest(key, GpuSpec.model_fields) if first["type"] == "extra_forbidden" else ""
        raise BadInput(f"{key}: {problem} {hint}") from None
