"""Looks at a Hugging Face model once, and reports plain data."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from autotune.spec import limits
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.task import Modelled, Task
from autotune.spec.workload import Survey
from autotune.training.model_facts import facts_of
from autotune.training.models.architecture import describe_choice, model_class_and_config
from autotune.training.models.assumptions import (
    check_options,
    describe_samples,
    describe_unbuilt,
    has_images_in_text,
    has_no_sequence,
)
from autotune.training.models.batches import Batches
from autotune.training.models.building import for_training, new_model
from autotune.training.models.config import describe_config
from autotune.training.models.image_tokens import choose_images, choose_whole_image
from autotune.training.models.own_code import OTHER_ROUTES
from autotune.training.models.parts import media_of
from autotune.training.models.quantized.counting import count_unpacked
from autotune.training.workloads.lora import describe_targets, heads_we_train, targets_we_choose
from autotune.training.workloads.preference import describe_preference, preference_refusals
from autotune.worker import calls


@calls.PROBE_MODEL.answered_by
def probe_model(request: calls.ModelRequest) -> ModelFacts:
    """Builds a Hugging Face model without weights, and describes it."""
    with _blaming_the_model(request.task):
        model_class, config = model_class_and_config(request.model, request.task)
    modelled = describe_config(request.model, request.task)
    with _blaming_the_model(request.task):
        with torch.device("meta"), _counting_modules():
            built = new_model(model_class, config, request.task, has_adapters=bool(request.lora))
        limits.check_limit(count_unpacked(built), limits.MAX_PARAMETERS, "parameters")
    found: Config = {}
    if request.task:
        found, samples = _look_at_samples(built, request, request.task)
        modelled = describe_choice(request.model, built) + samples + describe_unbuilt(request.model, built) + modelled
    if request.lora:
        found |= {"lora_targets": targets_we_choose(built, request.lora), "lora_heads": heads_we_train(built)}
        modelled += describe_targets(built, request.lora)
    with torch.device("meta"):
        model = for_training(built, request.task, request.lora)
        facts = facts_of(model)
    modelled = facts.modelled + describe_preference(model, request.task) + modelled
    refusals = facts.refusals | preference_refusals(request.task)
    return facts.model_copy(update=found | {"modelled": modelled, "refusals": refusals})


def _look_at_samples(model: Any, request: calls.ModelRequest, task: Task) -> tuple[Config, Modelled]:
    """Gives the facts about the samples that our loop makes, and their account. It refuses what it cannot make."""
    batches = Batches(model, request.seq_len or 1)
    check_options(model, task, request.generate)
    images, account = None, Modelled()
    if "images" in media_of(model):
        with torch.device("meta"):  # a copy that is never quantized, and whose attention needs no package
            plain = type(model)._from_config(copy.deepcopy(model.config), attn_implementation="eager")
        if has_images_in_text(model):
            images, account = choose_images(plain, task, request.seq_len)
        else:
            images, account = choose_whole_image(plain, task)
    found = {"images": images, "batch_length": 1 if has_no_sequence(model, batches) else None}
    return found, account + describe_samples(model, batches)


@contextlib.contextmanager
def _blaming_the_model(task: Task | None) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"model: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        if task and task.code:
            builder = f"its own code fails to build it with transformers {transformers.__version__}"
            raise BadInput(f"model: {builder} ({cause}). {OTHER_ROUTES}") from None
        raise BadInput(f"model: transformers cannot build it from this config. {cause}") from None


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
