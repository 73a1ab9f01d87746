"""Which keys of a job go with which workload: a Hugging Face model, a function or a script."""

from collections.abc import Iterable

from autotune.inputs.command.words import read_command
from autotune.inputs.job import Job
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.own_code import code_references

_TASK_KEYS = ("objective", "quantize", "images", "image_size", "freeze", "trust_remote_code")
_NEED_A_MODEL_CONFIG = ("lora_rank", "lora_targets", "generate", *_TASK_KEYS)
_SET_BY_A_SCRIPT = ("model", "baseline", "optimizers", *_NEED_A_MODEL_CONFIG)
_NEED_A_FUNCTION = ("batches", "loss")


def check_workload(job: Job) -> None:
    """Raises `BadInput` unless the job has one workload, and only keys that go with it."""
    if job.command:
        read_command(job.command)
        _refuse(job, _SET_BY_A_SCRIPT, "a script brings its own. Leave it out, and set it in the script")
    elif job.model is None:
        raise BadInput("model: is missing. Give --model with a Hub id, or a folder with a config.json.")
    if job.has_factory:
        _refuse(job, _NEED_A_MODEL_CONFIG, "needs a Hugging Face model by its config. Do that inside your function")
    else:
        _refuse(job, _NEED_A_FUNCTION, "goes with a function as the model. Give one, or leave this out")
    if not job.lora_rank:
        _refuse(job, ["lora_targets"], "has no adapters to place. Give --lora-rank too")
        _refuse(job, ["quantize"], "quantized weights cannot train, so they need adapters. Give --lora-rank too")
    if job.trust_remote_code and isinstance(job.model, dict):
        _check_code_is_named(job.model)


def _check_code_is_named(model: Config) -> None:
    """A config that is given by its content has no folder, so each of its classes must name a repository."""
    for reference in code_references(model.get("auto_map")).values():
        if not reference.repository:
            raise BadInput(
                f"model: its own code, {reference.module}.py, cannot be found from the config alone. "
                "Give the model's folder or its Hub id."
            )


def _refuse(job: Job, keys: Iterable[str], reason: str) -> None:
    for key in keys:
        if getattr(job, key) != Job.model_fields[key].default:
            raise BadInput(f"{key}: {reason}.")
