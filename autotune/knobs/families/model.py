"""The knobs that are set on the model. Each has a `ModelPatch` of the same name on the workers' side."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.knobs.kinds import FlagKnob, WordKnob
from autotune.knobs.knob import Knob, Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.errors import BadInput
from autotune.spec.estimate import Caveat
from autotune.spec.setup import Setup
from autotune.spec.units import parse_count, parse_flag

if TYPE_CHECKING:
    from autotune.knobs.space import Space

INPUT_GRADIENTS = "model.enable_input_require_grads()"  # a reentrant checkpoint needs an input that has a gradient


class Checkpointing(Knob):
    """Chooses which layers recompute their activations."""

    name = "checkpointing"
    meaning = "Recompute activations in the backward pass: `false`, `true`, or n for every n-th layer."
    default = False
    off_value = False
    lean_value = True
    shows_in_counted_work = True
    is_main = True

    def every(self, candidate: Knobs) -> int:
        """Gives n if the candidate checkpoints every n-th layer, and 0 if it checkpoints none."""
        return int(candidate.get(self.name, False))

    def is_reentrant(self, candidate: Knobs, setup: Setup) -> bool:
        """Tells whether the trials needed torch's older kind of checkpoint, as adapters do in an older stage 3."""
        has_frozen = setup.facts.trainable_parameters < setup.facts.parameters
        is_needed = has_frozen and not setup.capabilities.can_recompute_frozen_parameters
        return is_needed and self.is_on(candidate) and candidate.get("zero_stage") == 3

    def parse(self, value: object) -> Value:
        with contextlib.suppress(BadInput):
            return parse_flag(value)
        try:
            every = parse_count(value)
        except BadInput:
            raise BadInput(f"'{value}' must be true, false, or a whole number n for every n-th layer.") from None
        return every if every > 1 else bool(every)

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        return [False, 2, True]

    def effect(self, value: Value, setup: Setup) -> Value:
        return min(int(value), setup.facts.layers)

    def why_not(self, value: Value, setup: Setup) -> str | None:
        if value and not setup.facts.can_checkpoint:
            return "this model does not support checkpointing. Use false"
        if int(value) > 1 and setup.recipe:
            return f"{setup.recipe} has no setting to checkpoint only some layers. Use true or false"
        if int(value) > 1 and setup.facts.attentions and not setup.capabilities.can_checkpoint_some_layers:
            return f"{setup.capabilities.library('transformers')} checkpoints all layers or none. Use true or false"
        return None

    def position(self, value: Value) -> float:
        """Orders the values by the share of the layers that they checkpoint."""
        return 1 / int(value) if value else 0

    def neighbours(self, value: Value, choices: list[Value], is_towards_speed: bool) -> list[Value]:
        next_position = choices.index(value) + (-1 if is_towards_speed else 1)  # here it is less that is faster
        return [choices[next_position]] if 0 <= next_position < len(choices) else []

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, str]:
        return {} if self.every(candidate) == 1 else {"activations": f"{self.name}=true"}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return [f"checkpointing: {self.call(candidate, setup) if self.every(candidate) else 'off'}"]

    def call(self, candidate: Knobs, setup: Setup) -> str:
        """Gives the line of Python that checkpoints a Hugging Face `model` as the candidate does."""
        every = self.every(candidate)
        is_reentrant = self.is_reentrant(candidate, setup)
        options = [f'{{"use_reentrant": {is_reentrant}}}']
        if every > 1:
            options.append(f"every_n_layers={every}")
        if OFFLOAD_ACTIVATIONS.is_on(candidate):
            options.append("offload=True")
        call = f"model.{setup.capabilities.checkpointing_name}_enable({', '.join(options)})"
        return f"{call}; {INPUT_GRADIENTS}" if is_reentrant else call

    def trainer_arguments(self, candidate: Candidate, config: Config, setup: Setup) -> Config:
        every, offloads = self.every(candidate), OFFLOAD_ACTIVATIONS.is_on(candidate)
        name = setup.capabilities.checkpointing_name
        if not every:
            return {name: False}
        options: Config = {"use_reentrant": self.is_reentrant(candidate, setup)}
        if setup.capabilities.can_checkpoint_some_layers and not setup.recipe:
            options["every_n_layers"] = every
        if setup.capabilities.can_offload_checkpoints and not setup.recipe:
            options["offload"] = offloads
        return {name: True, f"{name}_kwargs": options}


class OffloadActivations(FlagKnob):
    """Moves the inputs of the checkpointed layers to the host."""

    name = "offload_activations"
    meaning = "Keep the checkpoints on the host. Applies with checkpointing."
    lean_value = False
    shows_in_counted_work = True
    applied_with = Checkpointing.name

    def applies(self, earlier: Knobs) -> bool:
        return CHECKPOINTING.is_on(earlier)

    def why_not(self, value: Value, setup: Setup) -> str | None:
        if value and not setup.capabilities.can_offload_checkpoints:
            return f"{setup.capabilities.library('transformers')} cannot offload checkpoints. Use false"
        if value and setup.recipe:
            return f"{setup.recipe} has no setting for the offload of transformers. Use false"
        if value and not setup.facts.can_offload_activations:
            return "transformers cannot offload this model's checkpoints. Use false"
        if value and setup.on_cpu:
            return "it needs a GPU to offload from. Use false"
        return None

    def make_room_for_pin(self, space: "Space") -> None:
        if self.is_on(space.pins):
            space.keep_only(CHECKPOINTING, bool)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, str]:
        if candidate.get(self.name) is False and not self.why_not(True, setup):
            return {"activations": f"{self.name}=true"}
        return {}


class Compile(FlagKnob):
    """Compiles the model. That takes minutes, so the search tries it late, and only on its leader."""

    name = "compile"
    meaning = "`torch.compile`, through the engine."
    lean_value = False
    has_predicted_speed = False
    unexplained_speed = 0.2  # dry runs are blind to it

    def why_not(self, value: Value, setup: Setup) -> str | None:
        if value and not setup.hardware.can_build_host_ops:
            return "torch.compile needs a C++ compiler. Install one, or use false"
        if value and setup.on_cpu and not setup.capabilities.can_watch_compiled_code:
            return f"on CPU ranks, {setup.capabilities.library('torch')} cannot meter compiled code. Use false"
        return None

    def for_dry_run(self, value: Value) -> tuple[Value, Caveat | None]:
        if value:
            return False, Caveat("compiled code cannot be dry-run", "without compile")
        return value, None

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return ["compile: engine.compile()" if self.is_on(candidate) else "compile: off"]

    def trainer_arguments(self, candidate: Candidate, config: Config, setup: Setup) -> Config:
        return {"torch_compile": self.is_on(candidate)}


class Attention(WordKnob):
    """Chooses among the attention implementations of a Hugging Face model."""

    name = "attention"
    meaning = "The attention implementation: `eager`, `sdpa` or `flash_attention_2`."
    words = ("eager", "sdpa", "flash_attention_2")
    lean_value = "sdpa"
    unexplained_speed = 0.05  # dry runs count the arithmetic, and do not know how well each kernel does it
    is_notable = False
    step_order = 0  # it is chosen as the model loads

    def base_value(self, setup: Setup) -> Value | None:
        return next(iter(setup.facts.attentions), None)

    def why_not(self, value: Value, setup: Setup) -> str | None:
        instead = f"Use {self.base_value(setup)}"
        if value not in setup.facts.attentions:
            return f"this model does not support it. {instead}"
        if value == "flash_attention_2" and not setup.hardware.has_flash_attention:
            return f"it needs the flash-attn package and a GPU that supports it. {instead}"
        if value == "flash_attention_2" and setup.precision == "fp32":
            return f"it needs bf16 or fp16. {instead}"
        return None

    def for_dry_run(self, value: Value) -> tuple[Value, Caveat | None]:
        if value == "flash_attention_2":
            return "sdpa", None  # which calls the same kernel, and needs no package
        return value, None

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, str]:
        if candidate.get(self.name) == "eager" and "sdpa" in setup.facts.attentions:
            return {"activations": f"{self.name}=sdpa"}
        return {}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return [f'attention: load the model with attn_implementation="{candidate[self.name]}", and set use_cache=False']


CHECKPOINTING = Checkpointing()
OFFLOAD_ACTIVATIONS = OffloadActivations()
COMPILE = Compile()
ATTENTION = Attention()
KNOBS = (CHECKPOINTING, OFFLOAD_ACTIVATIONS, COMPILE, ATTENTION)
