"""torch.compile, through the engine."""

import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Candidate, Value
from autotune.spec.facts import ModelFacts
from autotune.training.patches.patch import ModelPatch


class Compile(ModelPatch):
    """Compiles the model once its engine has started. A model that is already compiled stays so."""

    name = "compile"

    def apply_to_engine(self, engine: DeepSpeedEngine, knobs: Candidate) -> None:
        if knobs[self.name]:
            engine.compile()

    def read(self, model: torch.nn.Module) -> Value:
        return any(_is_compiled(module) for module in model.modules())

    def why_pinned(self, model: torch.nn.Module, surveyed: Value, facts: ModelFacts) -> str | None:
        return "the script compiles its model itself" if surveyed else None


def _is_compiled(module: torch.nn.Module) -> bool:
    """`module.compile()` works in place, and `torch.compile(module)` gives a wrapper."""
    return module._compiled_call_impl is not None or hasattr(module, "_orig_mod")


PATCHES = (Compile(),)
