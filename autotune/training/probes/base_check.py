"""Has DeepSpeed itself read the base config."""

import copy
import inspect

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig
from pydantic import ValidationError

from autotune.spec.data import Config, get_key, set_key
from autotune.spec.deepspeed_keys import BATCH_KEYS, REMOVED, STRICT, hint, nearest_key
from autotune.spec.errors import BadInput, BadKey, suggest
from autotune.worker import calls

_ADAMS = (FusedAdam, DeepSpeedCPUAdam, torch.optim.AdamW)
# The classes that the engine may build for an optimizer's type.
_IMPLEMENTATIONS: dict[str, tuple[type, ...]] = {
    "adam": _ADAMS,
    "adamw": _ADAMS,
    "lamb": (FusedLamb,),
    "lion": (FusedLion, DeepSpeedCPULion),
}


@calls.CHECK_BASE.answered_by
def check_base(base: Config) -> None:
    """Lets DeepSpeed itself read the config, so that what it refuses costs no trial."""
    config = {key: value for key, value in base.items() if key not in BATCH_KEYS}
    error = _refusal(config)
    if error:
        _check_removed_keys(config)
        raise _as_bad_input(error, _section_at_fault(config, error))
    # The engine reads these two only as it starts.
    optimizer = get_key(config, "optimizer.type")
    if optimizer:
        _check_optimizer(str(optimizer), get_key(config, "optimizer.params", {}))
    scheduler = get_key(config, "scheduler.type")
    if scheduler:
        _check_scheduler(str(scheduler), get_key(config, "scheduler.params", {}))


def _refusal(config: Config) -> Exception | None:
    try:
        DeepSpeedConfig(copy.deepcopy(config) | {"train_batch_size": 1})
    except Exception as error:
        return error
    return None


def _check_removed_keys(config: Config) -> None:
    for key, fix in REMOVED.items():
        if get_key(config, key) is not None and _is_refused_even_when_off(key):
            raise BadKey(key, f"DeepSpeed refuses it, because this feature has been removed. {fix}.")


def _is_refused_even_when_off(key: str) -> bool:
    """Whatever kind of value the key once took, one of these switches it off."""
    values: list[object] = [{}, False, -1]
    for off in values:
        config: Config = {}
        set_key(config, key, off)
        if not _refusal(config):
            return False
    return True


def _section_at_fault(config: Config, error: Exception) -> str | None:
    """Finds the section without which the error changes. Most of DeepSpeed's errors do not name it."""
    for section in config:
        others = {key: value for key, value in config.items() if key != section}
        if str(_refusal(others)) != str(error):
            return section
    return None


def _as_bad_input(error: Exception, section: str | None) -> BadInput:
    problem = f"DeepSpeed refuses it: {' '.join(str(error).split())}"
    if not section:
        return BadInput(problem)
    if isinstance(error, ValidationError):
        return _first_bad_key(error, section)
    return BadKey(section, problem)


def _first_bad_key(error: ValidationError, section: str) -> BadKey:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    if path[:1] != [section]:
        path.insert(0, section)
    key = ".".join(path)
    if first["type"] == "extra_forbidden":
        parent, _, name = key.rpartition(".")
        if name in STRICT.get(parent, ()):
            return BadKey(key, f"DeepSpeed {deepspeed.__version__} does not have this key yet. Remove it, or upgrade.")
        return BadKey(key, f"DeepSpeed refuses a key that it does not know here. {hint(parent, name) or 'Remove it.'}")
    if first["type"] == "int_from_float":
        return BadKey(key, f"DeepSpeed takes only a whole number, not {first['input']}. Write one, or remove the key.")
    cause = first.get("ctx", {}).get("error")
    if cause:
        return BadKey(key, f"DeepSpeed refuses it: {str(cause).rstrip('.')}.")
    return BadKey(key, f"{first['msg']}, not '{first['input']}'.")


def _check_optimizer(name: str, params: Config) -> None:
    if name.lower() not in DEEPSPEED_OPTIMIZERS and not inspect.isclass(getattr(torch.optim, name, None)):
        advice = suggest(name, [*DEEPSPEED_OPTIMIZERS, "SGD", "RMSprop", "Adafactor"])
        raise BadKey("optimizer.type", f"neither DeepSpeed nor torch.optim has '{name}'. {advice}")
    if "max_grad_norm" in params:
        raise BadKey(
            "optimizer.params.max_grad_norm", "DeepSpeed refuses it. Write gradient_clipping at the top level."
        )
    classes = _IMPLEMENTATIONS.get(name.lower())
    if not classes:
        return
    known = [key for optimizer_class in classes for key in _arguments(optimizer_class)]
    if classes is _ADAMS:
        known.insert(0, "torch_adam")  # the engine takes this one for itself
    _check_names("optimizer", name, params, known)


def _check_scheduler(name: str, params: Config) -> None:
    scheduler_class = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if not inspect.isclass(scheduler_class):
        advice = suggest(name, lr_schedules.VALID_LR_SCHEDULES)
        raise BadKey("scheduler.type", f"neither DeepSpeed nor torch has '{name}'. {advice}")
    arguments = _arguments(scheduler_class)
    _check_names("scheduler", name, params, list(arguments))
    for key, argument in arguments.items():
        if argument.default is argument.empty and key not in params:
            raise BadKey("scheduler.params", f"{name} needs {key}. Add it.")


def _arguments(built_class: type) -> dict[str, inspect.Parameter]:
    """Gives the arguments that a config may set: all but the first, which the engine passes."""
    return dict(list(inspect.signature(built_class).parameters.items())[1:])


def _check_names(section: str, name: str, params: Config, known: list[str]) -> None:
    for key in params:
        if key not in known:
            meant = nearest_key(key, known)
            advice = f"Did you mean '{meant}'?" if meant else "Remove it."
            raise BadKey(f"{section}.params.{key}", f"{name} takes no such parameter. {advice}")
