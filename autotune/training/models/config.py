"""Turns the contents of a config.json into transformers' config."""

from typing import Any

import transformers

from autotune.spec.data import Config
from autotune.spec.errors import BadInput, did_you_mean
from autotune.spec.task import Modelled, Task
from autotune.training.compat.transformers_api import decoded


def read_config(model: Config, task: Task | None) -> Any:
    """Gives the config object of a model."""
    model_type = model["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        hint = did_you_mean(model_type, transformers.CONFIG_MAPPING) or "Models with their own code are not supported."
        raise BadInput(f"transformers {transformers.__version__} has no model_type '{model_type}'. {hint}")
    config: Any = transformers.CONFIG_MAPPING[model_type].from_dict(decoded(model))
    config.use_cache = False
    config.get_text_config().use_cache = False
    return config


def own_class(config: Any, task: Task | None) -> Any:
    """Gives the model's class from its own code, or None if transformers has the class."""
    return None


def describe_config(model: Config, task: Task | None) -> Modelled:
    """Says which keys of the config have no effect."""
    return Modelled()
