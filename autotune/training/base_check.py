"""Has DeepSpeed itself read the base config."""

import copy
import inspect
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig
from pydantic import ValidationError

from autotune.spec.base_config import BATCH_KEYS
from autotune.spec.data import Config, get_key
from autotune.spec.deepspeed_keys import hint, nearest_key
from autotune.spec.errors import BadInput, suggest

_ADAMS = (FusedAdam, DeepSpeedCPUAdam, torch.optim.AdamW)
_IMPLEMENTATIONS = {"adam": _ADAMS, "adamw": _ADAMS, "lamb": (FusedLamb,), "lion": (FusedLion, DeepSpeedCPULion)}


def check_base(base: Config) -> None:
    """Lets DeepSpeed itself read the config, so that what it refuses costs no trial."""
    config = {key: value for key, value in base.items() if key not in BATCH_KEYS}
    if error := _refusal(config):
        # Most of DeepSpeed's errors do not say which section they are about.
        section = next((key for key in config if str(_refusal(_without(config, key))) != str(error)), None)
        if isinstance(error, ValidationError) and section:
            raise BadInput(_first_problem(error, section))
        cause = f"DeepSpeed refuses it: {' '.join(str(error).split())}"
        raise BadInput(f"{section}: {cause}" if section else cause)
    # The engine reads these two only as it starts.
    if name := get_key(config, "optimizer.type"):
        _check_optimizer(str(name), get_key(config, "optimizer.params", {}))
    if name := get_key(config, "scheduler.type"):
        _check_scheduler(str(name), get_key(config, "scheduler.params", {}))


def _without(config: Config, key: str) -> Config:
    return {name: value for name, value in config.items() if name != key}


def _refusal(config: Config) -> Exception | None:
    try:
        DeepSpeedConfig(copy.deepcopy(config) | {"train_batch_size": 1})
    except Exception as error:
        return error
    return None


def _first_problem(error: ValidationError, section: str) -> str:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    key = ".".join(path if path[:1] == [section] else [section, *path])
    if first["type"] == "extra_forbidden":
        around, _, name = key.rpartition(".")
        return f"{key}: DeepSpeed refuses a key that it does not know here. {hint(around, name) or 'Remove it.'}"
    if first["type"] == "int_from_float":
        return f"{key}: DeepSpeed takes only a whole number, not {first['input']}. Write one, or remove the key."
    if cause := first.get("ctx", {}).get("error"):
        return f"{key}: DeepSpeed refuses it: {str(cause).rstrip('.')}."
    return f"{key}: {first['msg']}, not '{first['input']}'."


def _check_optimizer(name: str, params: Config) -> None:
    if name.lower() not in DEEPSPEED_OPTIMIZERS and not inspect.isclass(getattr(torch.optim, name, None)):
        known = [*DEEPSPEED_OPTIMIZERS, "SGD", "RMSprop", "Adafactor"]
        raise BadInput(f"optimizer.type: neither DeepSpeed nor torch.optim has '{name}'. {suggest(name, known)}")
    if "max_grad_norm" in params:
        raise BadInput(
            "optimizer.params.max_grad_norm: DeepSpeed refuses it. Write gradient_clipping at the top level."
        )
    if classes := _IMPLEMENTATIONS.get(name.lower()):
        known = ["torch_adam"] * (classes is _ADAMS) + [key for kind in classes for key in _arguments(kind)]
        _check_names("optimizer", name, params, known)


def _check_scheduler(name: str, params: Config) -> None:
    kind = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if not inspect.isclass(kind):
        advice = suggest(name, lr_schedules.VALID_LR_SCHEDULES)
        raise BadInput(f"scheduler.type: neither DeepSpeed nor torch has '{name}'. {advice}")
    arguments = _arguments(kind)
    _check_names("scheduler", name, params, list(arguments))
    for key, argument in arguments.items():
        if argument.default is argument.empty and key not in params:
            raise BadInput(f"scheduler.params: {name} needs {key}. Add it.")


def _arguments(kind: Any) -> dict[str, inspect.Parameter]:
    """Those after the first, which the engine passes."""
    return dict(list(inspect.signature(kind).parameters.items())[1:])


def _check_names(section: str, name: str, params: Config, known: list[str]) -> None:
    for key in params:
        if key not in known:
            advice = f"Did you mean '{meant}'?" if (meant := nearest_key(key, known)) else "Remove it."
            raise BadInput(f"{section}.params.{key}: {name} takes no such parameter. {advice}")
