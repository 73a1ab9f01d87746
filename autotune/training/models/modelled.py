"""Says in words what a live model is, for the first lines of an answer."""

import torch

from autotune.spec.task import Modelled
from autotune.training.layers import hugging_face_part, size_of
from autotune.training.models.kinds import kind_of
from autotune.training.models.parts import IN_WORDS, parameters_of, parts_of
from autotune.training.models.quantization import describe_weights

_LEAST_SHARE_TO_NAME = 0.01  # of the parameters, where they are frozen and make up no whole part


def describe_model(model: torch.nn.Module) -> Modelled:
    """Gives the class, the objective, the weights' format and the frozen parts of any model, also a script's."""
    kind = kind_of(model)
    return Modelled(
        model_class=type(hugging_face_part(model) or model).__name__,
        objective=kind.value if kind else "",
        frozen=_frozen_parts(model),
    ) + describe_weights(model)


def _frozen_parts(model: torch.nn.Module) -> list[str]:
    pretrained = hugging_face_part(model)
    parts = {name: parameters_of(part) for name, part in parts_of(pretrained).items()} if pretrained else {}
    frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if any("lora_" in name for name in trained):
        rest = "" if all("lora_" in name for name in trained) else " and the modules that train beside them"
        towers = [IN_WORDS[name] for name in ("vision", "audio") if name in parts and parts[name] <= frozen]
        return [*towers, f"all but the adapters{rest}"]
    words = []
    # Sinusoidal positions are parameters in some models, and nobody chose to freeze them.
    unnamed = frozen - {parameter for name, parameter in model.named_parameters() if "embed_positions" in name}
    for name, parameters in parts.items():
        if parameters <= frozen and parameters & unnamed:
            words.append(IN_WORDS[name])
            unnamed -= parameters
    share = sum(map(size_of, unnamed)) / max(1, sum(map(size_of, model.parameters())))
    if share >= _LEAST_SHARE_TO_NAME:
        words.append(f"{'another ' if words else ''}{share:.0%} of the parameters")
    return words
