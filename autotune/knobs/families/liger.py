"""Liger's layers, and what they share with its loss."""

from typing import TYPE_CHECKING

from autotune.knobs.kinds import FlagKnob
from autotune.knobs.knob import SET_BY_OUR_CODE, Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.setup import Setup

if TYPE_CHECKING:
    from autotune.knobs.space import Space

LIGER = "liger"  # a value of the loss's knob
LOSS_KERNEL_KNOB = "loss_kernel"

_LAYER_OPTIONS = ("rope", "rms_norm", "layer_norm", "swiglu", "geglu", "relu_squared")


class LigerLayers(FlagKnob):
    """Puts one kernel in the place of each of a layer's runs of small operations."""

    name = "liger_layers"
    meaning = "Liger's kernels for norms, activations and the rotary embedding. It needs a GPU and `liger-kernel`."
    lean_value = True
    shows_in_counted_work = True
    unexplained_speed = 0.05  # dry runs count the traffic, and do not know what launching Triton's kernels costs

    def expand_auto(self, baseline: Value, setup: Setup) -> list[Value]:
        return super().expand_auto(baseline, setup) if has_liger(setup) else [baseline]

    def why_not(self, value: Value, setup: Setup) -> str | None:
        reason = why_not_liger(self.name, value, setup) if value else None
        return reason and f"{reason}. Use false"

    def why_not_installed(self, space: "Space") -> str | None:
        return why_no_package(self.name, True, space)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if self.is_on(candidate) or not has_liger(setup) or self.why_not(True, setup):
            return {}
        return {"activations": True}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return [f"{self.name}: {SET_BY_OUR_CODE}"] if self.is_on(candidate) else []

    def trainer_arguments(self, candidate: Candidate, config: Config, setup: Setup) -> Config | None:
        return liger_arguments(candidate, setup)

    def model_code(self, value: Value) -> list[str]:
        return ["use_liger_layers(model)"] if value else []

    def portable_modules(self, value: Value) -> list[str]:
        return ["liger_layers"] if value else []


def has_liger(setup: Setup) -> bool:
    """Tells whether Liger can be imported where the user trains."""
    return bool(setup.capabilities.liger_model_types)


def why_not_liger(name: str, value: Value, setup: Setup) -> str | None:
    """Says why this value of a knob, which is one of Liger's, cannot run. A dry run does without the package."""
    if setup.script and setup.script.survey.knobs.get(name) == value:
        return None
    if setup.on_cpu:
        return "Liger's kernels need a GPU"
    if reason := setup.facts.refusal(name, value):
        return reason
    model_type = setup.model.get("model_type")
    if has_liger(setup) and model_type and model_type not in setup.capabilities.liger_model_types:
        return f"the installed liger-kernel does not know the model type {model_type}, which a later one does"
    if setup.recipe == "axolotl":
        return "Axolotl sets Liger up by a plugin, as it loads the model. Switch that on to tune with it"
    if setup.recipe and not setup.capabilities.can_choose_liger_kernels:
        return f"the Trainer of {setup.capabilities.library('transformers')} cannot choose among Liger's kernels"
    return None


def why_no_package(name: str, value: Value, space: "Space") -> str | None:
    """Says that Liger is missing, if the space has this value of a knob."""
    is_needed = value in (space.baseline.get(name), *space.values.get(name, []))
    if not is_needed or has_liger(space.setup):
        return None
    return (
        f"{name}={str(value).lower()} needs Liger, which cannot be imported where you train. "
        "Run `pip install liger-kernel` there, in a version that goes with your transformers"
    )


def liger_arguments(candidate: Knobs, setup: Setup) -> Config | None:
    """Gives the Trainer's arguments for both of Liger's knobs, which it sets together. An older Trainer has none."""
    if not setup.capabilities.can_choose_liger_kernels:
        return None
    has_layers, has_loss = LIGER_LAYERS.is_on(candidate), candidate.get(LOSS_KERNEL_KNOB) == LIGER
    if not has_layers and not has_loss:
        return {"use_liger_kernel": False}
    options = {"fused_linear_cross_entropy": has_loss, "cross_entropy": False}
    if not has_layers:
        options |= dict.fromkeys(_LAYER_OPTIONS, False)
    elif setup.facts.expert_blocks:
        options["swiglu"] = False  # as in the trials, which leave the experts alone
    return {"use_liger_kernel": True, "liger_kernel_config": options}


LIGER_LAYERS = LigerLayers()
KNOBS = (LIGER_LAYERS,)
