"""All patches by their knob's name, and what is done with all of them at once."""

import importlib
import pkgutil

import torch

from autotune.spec.data import Candidate, Config
from autotune.training import patches
from autotune.training.models.quantized.refusals import refusals_of_weights
from autotune.training.patches.patch import ModelPatch


def _find_patches() -> dict[str, ModelPatch]:
    found: dict[str, ModelPatch] = {}
    for module in pkgutil.iter_modules(patches.__path__, f"{patches.__name__}."):
        if module.name in (__name__, ModelPatch.__module__):
            continue
        for patch in importlib.import_module(module.name).PATCHES:
            found[patch.name] = patch
    return dict(sorted(found.items(), key=lambda item: item[1].order))


PATCHES = _find_patches()


def patches_for(knobs: Candidate) -> list[ModelPatch]:
    """Gives the patches of the knobs that a candidate has. Any other knob is left alone."""
    return [patch for name, patch in PATCHES.items() if name in knobs]


def read_values(model: torch.nn.Module) -> Candidate:
    """Gives the value of every knob that the live model has a setting for."""
    values = {name: patch.read(model) for name, patch in PATCHES.items()}
    return {name: value for name, value in values.items() if value is not None}


def read_refusals(model: torch.nn.Module) -> dict[str, str]:
    """Gives, for each knob or value that the model cannot have, the reason."""
    refusals: dict[str, str] = {}
    for patch in PATCHES.values():
        refusals |= patch.refusals(model)
    return refusals | refusals_of_weights(model)


def read_details(model: torch.nn.Module) -> Config:
    """Gives what the patches show in a record beside their values."""
    details: Config = {}
    for patch in PATCHES.values():
        details |= patch.details(model)
    return details
