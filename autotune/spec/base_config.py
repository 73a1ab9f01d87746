"""The user's DeepSpeed config: reading it, and filling its "auto" values as the Hugging Face Trainer would."""

import copy
import json
import math
import re
from typing import Any

from autotune.spec.data import Config, flatten, get_key, set_key
from autotune.spec.errors import BadInput
from autotune.spec.facts import Precision
from autotune.spec.knobs import KNOBS
from autotune.spec.units import parse_count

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
_SECTIONS = ("zero_optimization", "optimizer", "optimizer.params", "scheduler", "bf16", "fp16")
_SECTIONS_OF_OFFLOAD = ("zero_optimization.offload_optimizer", "zero_optimization.offload_param")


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
        config: Config = json.loads(json.dumps(given))
    except (TypeError, ValueError) as error:
        raise BadInput(f"holds a value that JSON cannot: {error}.") from None
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    for section in _SECTIONS + _SECTIONS_OF_OFFLOAD:
        if not isinstance(get_key(config, section, {}), dict):
            raise BadInput(f"{section}: must be an object in braces, not '{get_key(config, section)}'.")
    _rename_old_keys(config.get("zero_optimization") or {})
    for key, value in flatten(config).items():
        if any(
            isinstance(item, float) and not math.isfinite(item)
            for item in (value if isinstance(value, list) else [value])
        ):
            raise BadInput(f"{key}: {value} is not allowed in JSON. Write a finite number.")
        if isinstance(value, str) and not key.endswith(("name", "path", "dir", "project", "group", "team")):
            set_key(config, key, _unquoted(value))
    parsers: Config = {knob.key: knob.parse for knob in KNOBS.values() if knob.key}
    parsers |= dict.fromkeys(BATCH_KEYS, lambda value: parse_count(value, 1))
    for key, parse in parsers.items():
        if (value := get_key(config, key, "auto")) != "auto":
            try:
                set_key(config, key, parse(value))
            except BadInput as error:
                raise BadInput(f"{key}: {error}") from None
    if get_key(config, "zero_optimization.stage") == "auto":
        raise BadInput('zero_optimization.stage: nothing fills in "auto" here. Write the stage that you train with.')
    if get_key(config, "bf16.enabled") is True and get_key(config, "fp16.enabled") is True:
        raise BadInput("bf16.enabled and fp16.enabled are both true. Keep one.")
    return config


def _unquoted(text: str) -> Any:
    if text.strip().lower() == "auto":
        return "auto"
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d{1,2})?", text.lower()) else text


def _rename_old_keys(zero: Config) -> None:
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if zero.pop(old, None):
            zero.setdefault(new, {"device": "cpu"})
    for name in ("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance", "param_persistence_threshold"):
        if name in zero:
            zero.setdefault(f"stage3_{name}", zero.pop(name))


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
    from_model = {
        "zero_optimization.reduce_bucket_size": hidden_size**2,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden_size,
    }
    defaults = dict(_TRAINER_DEFAULTS)
    if rate := stated(config, "optimizer.params.lr") or stated(config, "scheduler.params.warmup_max_lr"):
        defaults["optimizer.params.lr"] = defaults["scheduler.params.warmup_max_lr"] = rate
    assumed, knob_keys = {}, {knob.key for knob in KNOBS.values()}
    for key, value in flatten(config).items():
        if value == "auto" and key in from_model:
            set_key(config, key, from_model[key])
        elif value == "auto" and key in defaults:
            assumed[key] = defaults[key]
            set_key(config, key, defaults[key])
        elif value == "auto" and key in knob_keys:  # the Trainer leaves these, and DeepSpeed takes its default
            section, _, last = key.rpartition(".")
            del get_key(config, section)[last]
    return config, assumed
