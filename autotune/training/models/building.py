"""Builds a model with random weights, for probes, trials and dry runs alike."""

from typing import Any

from autotune.spec.task import Task
from autotune.spec.workload import Lora
from autotune.training.models.freezing import freeze
from autotune.training.workloads.lora import with_adapters


def new_model(model_class: Any, config: Any, task: Task | None = None, **options: Any) -> Any:
    """Gives the model as `from_pretrained` would, but for its weights' values. `options` are `_from_config`'s."""
    return model_class._from_config(config, **options)


def for_training(model: Any, task: Task | None, lora: Lora | None) -> Any:
    """Gives the model with its adapters, and with the parts frozen that do not train."""
    model = with_adapters(model, lora)
    if task:
        freeze(model, task.freeze)
    return model
