"""The first lines of every answer: what it is about, and what it leaves out."""

from pathlib import PurePath

from autotune.spec.setup import Setup
from autotune.spec.units import counted

_NAMELESS = ("", "..")  # the last part of a path that does not tell which folder it is


def model_label(setup: Setup) -> str:
    """Names the workload. A stored `model: .` has lost its folder, so the model's type stands for that."""
    if PurePath(setup.model_name).name in _NAMELESS:
        return str(setup.model.get("model_type", setup.model_name))
    return setup.model_name


def modelled_lines(setup: Setup, left_out: list[str]) -> list[str]:
    """Gives the class, the objective, the weights' format, what is frozen, and what is assumed or left out."""
    modelled = setup.modelled
    parts = [modelled.model_class or model_label(setup), modelled.objective]
    parts.append(f"weights: {modelled.weights or setup.precision}")
    parts.append(f"frozen: {_frozen(setup)}")
    lines = ["; ".join(filter(None, parts))]
    if modelled.assumed:
        lines.append(f"Assumed: {'; '.join(modelled.assumed)}")
    if left_out:
        lines.append(f"Not modelled: {'; '.join(left_out)}")
    return lines


def _frozen(setup: Setup) -> str:
    """A factory, and a stored answer of release 0.1.0, name no parts. Their counts still tell."""
    if setup.modelled.frozen:
        return ", ".join(setup.modelled.frozen)
    count = setup.facts.parameters - setup.facts.trainable_parameters
    return counted(count, "parameter") if count > 0 else "nothing"
