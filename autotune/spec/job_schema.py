"""The JSON Schema of a job file, for editors and for the service's OpenAPI docs."""

from autotune.spec.data import Config
from autotune.spec.knobs import KNOBS
from autotune.spec.optimizers import ALGORITHMS

_COUNT: Config = {"type": ["integer", "string"], "minimum": 1, "pattern": r"^\s*\d[\d._]*([eE]\+?\d+)?\s*$"}
_SIZE: Config = {"type": "string", "pattern": r"^\s*[\d.]+\s*([KkMmGgTt][Ii]?)?[Bb]\s*$"}
_DURATION: Config = {"type": "string", "pattern": r"^\s*([\d.]+\s*[A-Za-z]+\s*)+$"}
_TEXT: Config = {"type": "string"}
_NAME_OR_CONTENT: Config = {"type": ["string", "object"]}
_WORDS: Config = {"type": ["array", "string"], "items": {"type": ["string", "number"]}}


def job_schema() -> Config:
    knobs = {
        "type": ["object", "array", "string"],
        "properties": {name: {"description": knob.meaning} for name, knob in KNOBS.items()},
        "additionalProperties": False,
    }
    keys = {
        "model": (_NAME_OR_CONTENT, "A Hub id, a folder with a config.json, or the config itself."),
        "command": (_WORDS, "Your own training command, in place of a model."),
        "seq_len": (_COUNT, "The longest sequence."),
        "global_batch": (_COUNT, "Sequences per optimizer step, over all devices."),
        "gpus": (_COUNT, "Ranks of one trial."),
        "gpu": (_NAME_OR_CONTENT, "For estimate and plan: the card to assume, like A100-80GB."),
        "memory": (_SIZE, "Limit per device, like 40GiB."),
        "host_memory": (_SIZE, "Limit per node."),
        "precision": ({"enum": ["bf16", "fp16", "fp32", "bfloat16", "float16", "float32"]}, "What to train in."),
        "base": (_NAME_OR_CONTENT, "Your DeepSpeed or Accelerate config: a file, or its content."),
        "baseline": (knobs, "What you run today outside the base config."),
        "space": (_NAME_OR_CONTENT, "What to search: default, quick, zero3, low_memory, a file, or its content."),
        "set": (knobs, "Knobs to pin."),
        "lora_rank": (_COUNT, "Train LoRA adapters of this rank."),
        "lora_targets": (_WORDS, "The modules that get adapters."),
        "optimizers": (_WORDS, f"Other algorithms that may be tried: {', '.join(ALGORITHMS)}."),
        "generate": (_COUNT, "Tokens that evaluation generates."),
        "nvme_path": (_TEXT, "Where NVMe offload may write."),
        "trials": (_COUNT, "Most search trials to launch."),
        "time": (_DURATION, "Deadline for everything, like 30m."),
        "trial_timeout": (_DURATION, "A trial with no progress for this long is hung."),
        "seed": (_COUNT | {"minimum": 0}, "Of the search, the weights and the batches."),
        "warm_start": (_TEXT, "The run folder of a similar job."),
        "out": (_TEXT, "The run folder."),
        "ray_address": (_TEXT, "An existing Ray cluster."),
        "server": (_TEXT, "The URL of a tuning service to run on."),
    }
    return {
        "title": "deepspeed-autotune job",
        "type": "object",
        "properties": {key: shape | {"description": meaning} for key, (shape, meaning) in keys.items()},
        "additionalProperties": False,
    }
