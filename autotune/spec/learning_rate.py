"""Finds a learning rate that we filled in because a config needs one, and that the user never chose."""

from autotune.spec.data import Config, get_key
from autotune.spec.optimizer_config import CLIENT_OPTIMIZER, TRAINER_LEARNING_RATE
from autotune.spec.setup import Setup

_RATE_KEYS = ("optimizer.params.lr", f"{CLIENT_OPTIMIZER}.params.lr", "scheduler.params.warmup_max_lr")


def stand_in_rate_keys(config: Config, setup: Setup) -> list[str]:
    """Gives the keys of `config` whose learning rate is only the Trainer's default."""
    if TRAINER_LEARNING_RATE in _users_rates(setup):
        return []
    return [key for key in _RATE_KEYS if get_key(config, key) == TRAINER_LEARNING_RATE]


def _users_rates(setup: Setup) -> list[object]:
    if setup.base_is_stock:
        return []
    # A script fills each "auto" with its own rate. Without a script, we filled them.
    filled_by_us = [] if setup.script else setup.assumed_keys
    return [get_key(setup.base, key) for key in _RATE_KEYS if key not in filled_by_us]
