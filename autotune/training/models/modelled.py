"""Says in words what a live model is, for the first lines of an answer."""

import torch

from autotune.spec.task import Modelled
from autotune.training.layers import hugging_face_part
from autotune.training.models.quantization import describe_weights


def describe_model(model: torch.nn.Module) -> Modelled:
    """Gives the class, the weights' format and the frozen parts of any model, also a script's or a factory's."""
    return Modelled(model_class=type(hugging_face_part(model) or model).__name__) + describe_weights(model)
