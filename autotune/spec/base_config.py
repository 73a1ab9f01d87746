"""The user's DeepSpeed config: reading it, and filling its "auto" values as the Hugging Face Trainer would."""

import copy
import json
import math
import re
from collections.abc import Callable
from typing import Any

from autotune.spec.data import Config, flatten, get_key, set_key
from autotune.spec.deepspeed_keys import LENIENT, REMOVED, RENAMED, STRICT, ZERO, hint
from autotune.spec.errors import BadInput
from autotune.spec.facts import Precision
from autotune.spec.knobs import KNOBS
from autotune.spec.units import parse_count, parse_flag

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
TRAINER_LEARNING_RATE = 5e-5

# What the Trainer would write if its own arguments were left at their defaults.
_TRAINER_DEFAULTS: Config = {
    "gradient_clipping": 1.0,
    "optimizer.params.lr": TRAINER_LEARNING_RATE,
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_max_lr": TRAINER_LEARNING_RATE,
    "scheduler.params.warmup_num_steps": 1,
    "scheduler.params.total_num_steps": 1_000_000,  # a stand-in: only the user's data gives the real number
}
_FROM_HIDDEN_SIZE: dict[str, Callable[[int], int]] = {
    f"{ZERO}.reduce_bucket_size": lambda size: size * size,
    f"{ZERO}.stage3_prefetch_bucket_size": lambda size: int(0.9 * size * size),
    f"{ZERO}.stage3_param_persistence_threshold": lambda size: 10 * size,
}
FILLED_KEYS = (*BATCH_KEYS, *_TRAINER_DEFAULTS, *_FROM_HIDDEN_SIZE, "bf16.enabled", "fp16.enabled")
_TEXT_KEYS = ("name", "names", "path", "dir", "file", "project", "group", "team", "_key", "workspace", "suffixes")
_TEMPLATE_BLANK = re.compile(r"\{\{.*\}\}|\$\{.*\}|\$\w+|<[\w -]+>")


def stock_config() -> Config:
    """The usual Hugging Face ZeRO-3 config, with micro batch 1."""
    return {
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": TRAINER_LEARNING_RATE, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0},
        },
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "contiguous_gradients": True,
            "sub_group_size": 1_000_000_000,
            "reduce_bucket_size": "auto",
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_max_live_parameters": 1_000_000_000,
            "stage3_max_reuse_distance": 1_000_000_000,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "gradient_clipping": 1.0,
        "train_micro_batch_size_per_gpu": 1,
    }


def normalized(given: Config) -> Config:
    """The config as strict JSON, with today's key names and checked values for knobs and batch sizes."""
    try:
        config: Config = _typed("", json.loads(json.dumps(given)))
    except BadInput:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"holds a value that JSON cannot: {error}.") from None
    if isinstance(config.get(ZERO), bool):
        config[ZERO] = {"stage": int(config[ZERO])}
    _rename_old_keys(config)
    _drop_removed_keys(config)
    _check_sections(config)
    _parse_values(config)
    if get_key(config, f"{ZERO}.stage") == "auto":
        raise BadInput(f'{ZERO}.stage: "auto" leaves it to the launch command. Write the stage that you train with.')
    if get_key(config, "bf16.enabled") is True and get_key(config, "fp16.enabled") is True:
        raise BadInput("fp16.enabled: is true, and so is bf16.enabled. Keep one.")
    return config


def _typed(key: str, value: Any) -> Any:
    """With numbers and flags out of their quotes."""
    if isinstance(value, dict):
        # Accelerate writes an infinite steps_per_print for "never", which is DeepSpeed's default.
        items = [item for item in value.items() if item != ("steps_per_print", math.inf)]
        return {name: _typed(f"{key}.{name}".removeprefix("."), child) for name, child in items}
    if isinstance(value, list) and not key.endswith(_TEXT_KEYS):
        return [_typed(key, item) for item in value]
    if isinstance(value, str) and not key.endswith(_TEXT_KEYS):
        if _TEMPLATE_BLANK.fullmatch(value.strip()):
            raise BadInput(f"{key}: '{value}' is a template's blank. Fill the template in first.")
        value = _unquoted(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise BadInput(f"{key}: {value} is not allowed in JSON. Write a finite number.")
    # Sizes are written like 1e9, and DeepSpeed's compiled ops take no floats.
    return int(value) if isinstance(value, float) and value.is_integer() and 1000 <= value < 2**63 else value


def _unquoted(text: str) -> Any:
    word = text.strip().lower()
    if word in ("auto", "true", "false"):
        return word if word == "auto" else word == "true"
    if re.fullmatch(r"[-+]?\d{1,30}(_\d{3})*", word):
        return int(word)
    return float(word) if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?", word) else text


def _holder(config: Config, key: str) -> tuple[Config, str]:
    """The section that would hold `key`, and the key's name there."""
    section, _, name = key.rpartition(".")
    holder = get_key(config, section) if section else config
    return holder if isinstance(holder, dict) else {}, name


def _rename_old_keys(config: Config) -> None:
    for old, new in RENAMED.items():
        holder, name = _holder(config, old)
        if (value := holder.pop(name, None)) is None:
            continue
        if name.startswith("cpu_offload"):
            if not isinstance(get_key(config, new, {}), dict) or (value == "auto" or not value):
                continue
            new, value = f"{new}.device", "cpu"
        if get_key(config, new, value) != value:
            raise BadInput(f"{old}: is another name for {new}, which says otherwise. Keep one.")
        set_key(config, new, value)


def _drop_removed_keys(config: Config) -> None:
    for key, fix in REMOVED.items():
        holder, name = _holder(config, key)
        if _is_switched_on(holder.pop(name, None)):
            raise BadInput(f"{key}: DeepSpeed refuses it, because this feature has been removed. {fix}.")


def _is_switched_on(value: Any) -> bool:
    if not isinstance(value, dict):
        return value not in (None, False, -1, "auto")
    switches = [child for key, child in flatten(value).items() if key.rpartition(".")[2] == "enabled"]
    return any(map(_is_switched_on, switches)) if switches else bool(value)


def _check_sections(config: Config) -> None:
    for section in (*STRICT, *filter(None, LENIENT), "optimizer.params", "scheduler.params"):
        holder, name = _holder(config, section)
        if holder.get(name) is None:
            holder.pop(name, None)
        elif not isinstance(holder[name], dict):
            raise BadInput(f"{section}: must be an object in braces, not '{holder[name]}'.")
    for section in filter(config.get, ("optimizer", "scheduler")):
        if not (kind := str(get_key(config, f"{section}.type", "")).strip()):
            raise BadInput(f"{section}: has no type, so DeepSpeed would ignore it. Add one, or remove the section.")
        config[section]["type"] = kind
    for section, known in STRICT.items():
        # A key that resembles none may be from a later release, so DeepSpeed itself judges it.
        for name in get_key(config, section, {}):
            if name not in known and (advice := hint(section, name)):
                raise BadInput(f"{section}.{name}: DeepSpeed refuses a key that it does not know here. {advice}")


def _parse_values(config: Config) -> None:
    parsers: Config = {knob.key: knob.parse for knob in KNOBS.values() if knob.key}
    parsers |= dict.fromkeys(BATCH_KEYS, lambda value: parse_count(value, 1))
    parsers |= dict.fromkeys(("bf16.enabled", "fp16.enabled"), parse_flag)
    parsers |= {key: _number for key, default in _TRAINER_DEFAULTS.items() if not isinstance(default, list)}
    parsers["steps_per_print"] = _number
    for name, value in get_key(config, "optimizer.params", {}).items():
        if value is None and f"optimizer.params.{name}" in _TRAINER_DEFAULTS:
            raise BadInput(f'optimizer.params.{name}: is null. Write its value, or "auto".')
    for key, parse in parsers.items():
        if (value := get_key(config, key, "auto")) != "auto":
            try:
                set_key(config, key, parse(value))
            except BadInput as error:
                raise BadInput(f"{key}: {error}") from None


def _number(value: Any) -> Any:
    numbers = value if isinstance(value, list) else [value]  # a schedule may have one per parameter group
    if not all(isinstance(number, int | float) for number in numbers):
        raise BadInput(f"'{value}' is not a number. Write it like 0.5 or 1e-4.")
    return value


def stated(config: Config, key: str) -> Any:
    """The value at `key`, or None where it is missing or "auto"."""
    value = get_key(config, key)
    return None if value == "auto" else value


def stated_precision(config: Config) -> Precision | None:
    """None where the config leaves the choice open."""
    bf16, fp16 = (get_key(config, f"{name}.enabled", False) for name in ("bf16", "fp16"))
    if bf16 is True or fp16 is True:
        return "bf16" if bf16 is True else "fp16"
    return None if "auto" in (bf16, fp16) else "fp32"


def filled(given: Config, hidden_size: int, precision: Precision) -> tuple[Config, Config]:
    """The config without "auto", and the values in it that are only the Trainer's defaults."""
    config = copy.deepcopy(given)
    for name in ("bf16", "fp16"):
        if name in config or name == precision:
            set_key(config, f"{name}.enabled", name == precision)
    for key in BATCH_KEYS:
        if config.get(key) == "auto":
            del config[key]
    defaults = dict(_TRAINER_DEFAULTS)
    if rate := stated(config, "optimizer.params.lr") or stated(config, "scheduler.params.warmup_max_lr"):
        defaults["optimizer.params.lr"] = defaults["scheduler.params.warmup_max_lr"] = rate
    assumed = {}
    for key in [key for key, value in flatten(config).items() if value == "auto"]:
        holder, name = _holder(config, key)
        if key in _FROM_HIDDEN_SIZE:
            holder[name] = _FROM_HIDDEN_SIZE[key](hidden_size)
        elif key in defaults:
            holder[name] = assumed[key] = copy.copy(defaults[key])
        else:  # nothing fills it, so DeepSpeed's default holds
            holder.pop(name, None)
    return config, assumed
