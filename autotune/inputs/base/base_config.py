"""What a base config states, and its "auto" values filled as the Hugging Face Trainer would fill them."""

import copy
from collections.abc import Callable
from typing import Any

from autotune.spec.data import Config, flatten, get_key, locate_key, set_key
from autotune.spec.deepspeed_keys import BATCH_KEYS, MICRO_BATCH_KEY, ZERO
from autotune.spec.facts import Precision
from autotune.spec.optimizer_config import TRAINER_LEARNING_RATE

# What the Trainer would write if its own arguments were left at their defaults.
TRAINER_DEFAULTS: Config = {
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
# The Trainer's own formulas.
_FROM_HIDDEN_SIZE: dict[str, Callable[[int], int]] = {
    f"{ZERO}.reduce_bucket_size": lambda size: size * size,
    f"{ZERO}.stage3_prefetch_bucket_size": lambda size: int(0.9 * size * size),
    f"{ZERO}.stage3_param_persistence_threshold": lambda size: 10 * size,
}
PRECISION_KEYS = ("bf16.enabled", "fp16.enabled")
FILLED_KEYS = (*BATCH_KEYS, *TRAINER_DEFAULTS, *_FROM_HIDDEN_SIZE, *PRECISION_KEYS)


def stock_config() -> Config:
    """Gives the usual Hugging Face ZeRO-3 config, with micro batch 1."""
    return {
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": TRAINER_LEARNING_RATE, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0},
        },
        ZERO: {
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
        MICRO_BATCH_KEY: 1,
    }


def stated(config: Config, key: str) -> Any:
    """Gives the value at `key`, or None where it is missing or "auto"."""
    value = get_key(config, key)
    return None if value == "auto" else value


def stated_precision(config: Config) -> Precision | None:
    """Gives the config's precision, or None where it leaves the choice open."""
    bf16 = get_key(config, "bf16.enabled")
    fp16 = get_key(config, "fp16.enabled")
    if bf16 is True:
        return "bf16"
    if fp16 is True:
        return "fp16"
    return None if "auto" in (bf16, fp16) else "fp32"


def filled(given: Config, hidden_size: int, precision: Precision) -> tuple[Config, Config]:
    """Gives the config without "auto", and those of its values that are only the Trainer's defaults."""
    config = copy.deepcopy(given)
    for name in ("bf16", "fp16"):
        if name in config or name == precision:
            set_key(config, f"{name}.enabled", name == precision)
    defaults = _trainer_defaults_for(config)
    assumed = {}
    auto_keys = [key for key, value in flatten(config).items() if value == "auto"]
    for key in auto_keys:
        section, name = locate_key(config, key)
        if key in _FROM_HIDDEN_SIZE:
            section[name] = _FROM_HIDDEN_SIZE[key](hidden_size)
        elif key in defaults:
            section[name] = copy.copy(defaults[key])
            assumed[key] = section[name]
        else:  # each candidate sets the batch sizes, and for any other key DeepSpeed's default holds
            section.pop(name, None)
    return config, assumed


def _trainer_defaults_for(config: Config) -> Config:
    """The Trainer has one learning rate, so a rate that the config states in one place fills the other."""
    rate = stated(config, "optimizer.params.lr") or stated(config, "scheduler.params.warmup_max_lr")
    if not rate:
        return TRAINER_DEFAULTS
    return TRAINER_DEFAULTS | {"optimizer.params.lr": rate, "scheduler.params.warmup_max_lr": rate}
