"""Looks once at the model and the batches that the user's functions make."""

import torch

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.workload import Factory
from autotune.training.batch import holds_tokens, main_input
from autotune.training.layers import hugging_face_part
from autotune.training.model_facts import facts_of
from autotune.training.workloads.factory import Functions
from autotune.worker import calls


@calls.PROBE_FACTORY.answered_by
def probe_factory(factory: Factory) -> ModelFacts:
    """Gives the facts of a factory's model, or raises `BadInput` if its functions fail."""
    try:
        functions = Functions(factory)
        tensor = main_input(next(functions.batches(1)))
        model = _without_weights_if_possible(functions)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"model: it or batches raised {type(error).__name__}: {error}") from None
    facts = facts_of(model)
    if not facts.trainable_parameters:
        raise BadInput("model: has no parameter that requires a gradient.")
    found: Config = {"batch_length": 1}
    if tensor is not None and holds_tokens(tensor):
        found["batch_length"] = tensor.shape[1]
    if not hugging_face_part(model):
        # A second forward pass would update a batch norm's statistics twice.
        keeps_statistics = any(getattr(module, "track_running_stats", False) for module in model.modules())
        found["can_checkpoint"] = facts.layers > 1 and not keeps_statistics
    return facts.model_copy(update=found)


def _without_weights_if_possible(functions: Functions) -> torch.nn.Module:
    try:
        with torch.device("meta"):
            return functions.model()
    except (RuntimeError, NotImplementedError):  # it needs its values, as when it loads weights
        return functions.model()
