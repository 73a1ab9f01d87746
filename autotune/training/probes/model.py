"""Looks at a Hugging Face model once, and reports plain data."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from autotune.spec import limits
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.task import Task
from autotune.spec.workload import Survey
from autotune.training.layers import count_parameters
from autotune.training.model_facts import facts_of
from autotune.training.models.architecture import model_class_and_config
from autotune.training.models.building import for_training, new_model
from autotune.training.models.config import describe_config
from autotune.training.workloads.preference import describe_preference
from autotune.worker import calls


@calls.PROBE_MODEL.answered_by
def probe_model(request: calls.ModelRequest) -> ModelFacts:
    """Builds a Hugging Face model without weights, and describes it."""
    try:
        model_class, config = model_class_and_config(request.model, request.task)
        with torch.device("meta"), _counting_modules():
            built = new_model(model_class, config, request.task)
        limits.check_limit(count_parameters(built), limits.MAX_PARAMETERS, "parameters")
    except BadInput as error:
        raise BadInput(f"model: {error}") from None
    except Exception as error:
        cause = " ".join(str(error).split())
        raise BadInput(
            f"model: transformers cannot build it from this config. {type(error).__name__}: {cause}"
        ) from None
    with torch.device("meta"):
        model = for_training(built, request.task, request.lora)
        facts = facts_of(model)
    modelled = facts.modelled + describe_preference(model, request.task) + describe_config(request.model, request.task)
    return facts.model_copy(update={"modelled": modelled})


@contextlib.contextmanager
def _counting_modules() -> Iterator[None]:
    """Stops a model that grows without end, by a size whose name the tuner's check of the config does not know."""
    numbers = itertools.count(1)

    def count(*_: object) -> None:
        limits.check_limit(next(numbers), limits.MAX_MODULES, "modules")

    with torch.nn.modules.module.register_module_module_registration_hook(count):
        yield


@calls.CAN_REBUILD.answered_by
def can_rebuild(survey: Survey) -> bool:
    """Tells whether dry runs and checks would build the very model of a script's survey."""
    try:
        model_class, _ = model_class_and_config(survey.model, Task())
        rebuilt = probe_model(calls.ModelRequest(model=survey.model, lora=survey.lora, task=Task()))
    except BadInput:
        return False
    return (
        survey.model["architectures"] == [model_class.__name__]
        and rebuilt.parameters == survey.facts.parameters
        and rebuilt.trainable_parameters == survey.facts.trainable_parameters
    )
