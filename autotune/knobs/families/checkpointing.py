"""Activation checkpointing, and the offload of its checkpoints."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.knobs.kinds import FlagKnob
from autotune.knobs.knob import HOST, Knob, Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.errors import BadInput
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
    usual_saving = 0.9
    shows_in_counted_work = True
    is_main = True

    @property
    def title(self) -> str:
        return "activation checkpointing"

    def every(self, candidate: Knobs) -> int:
        """Gives n if the candidate checkpoints every n-th layer, and 0 if it checkpoints none."""
        return int(candidate.get(self.name, False))

    def is_reentrant(self, candidate: Knobs, setup: Setup) -> bool:
        """Tells whether the trials needed torch's older kind of checkpoint, as adapters do in an older stage 3."""
        has_frozen = setup.facts.trainable_parameters < setup.facts.parameters
        is_needed = has_frozen and not setup.capabilities.can_recompute_frozen_parameters
        is_needed |= setup.facts.has_4bit_layers  # or else bitsandbytes keeps every gathered weight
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

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        return {} if self.every(candidate) == 1 else {"activations": True}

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

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if candidate.get(self.name) is False and not self.why_not(True, setup):
            return {"activations": True}
        return {HOST: False} if self.is_on(candidate) else {}


CHECKPOINTING = Checkpointing()
OFFLOAD_ACTIVATIONS = OffloadActivations()
KNOBS = (CHECKPOINTING, OFFLOAD_ACTIVATIONS)
