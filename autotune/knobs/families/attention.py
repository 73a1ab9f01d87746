"""The attention implementation of a Hugging Face model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.knobs.kinds import WordKnob, without_beside_auto
from autotune.knobs.knob import Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.estimate import Caveat
from autotune.spec.gpu import HOPPER
from autotune.spec.setup import Setup

if TYPE_CHECKING:
    from autotune.knobs.space import Space

_FLASH_2, _FLASH_3 = "flash_attention_2", "flash_attention_3"


class Attention(WordKnob):
    """Chooses among the attention implementations of a Hugging Face model."""

    name = "attention"
    meaning = (
        "The attention implementation: `eager`, `sdpa`, `flash_attention_2` or `flash_attention_3`. "
        "`auto` leaves the last one out."
    )
    words = ("eager", "sdpa", _FLASH_2, _FLASH_3)
    lean_value = "sdpa"
    unexplained_speed = 0.05  # dry runs count the arithmetic, and do not know how well each kernel does it
    is_notable = False
    step_order = 0  # it is chosen as the model loads

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        return [word for word in self.words if word != _FLASH_3]

    def listed_values(self, listed: list[Value] | None, baseline: Value, setup: Setup) -> list[Value] | None:
        can_gain = int(setup.hardware.capability or 0) == HOPPER and not self.why_not(_FLASH_3, setup)
        return listed if can_gain else without_beside_auto(_FLASH_3, listed)

    def base_value(self, setup: Setup) -> Value | None:
        return next(iter(setup.facts.attentions), None)

    def why_not(self, value: Value, setup: Setup) -> str | None:
        instead = f"Use {self.base_value(setup)}"
        if (_FLASH_2 if value == _FLASH_3 else value) not in setup.facts.attentions:  # a model has one code for both
            return f"this model does not support it. {instead}"
        if value == _FLASH_2 and not setup.hardware.has_flash_attention:
            return f"it needs the flash-attn package and a GPU that supports it. {instead}"
        if value == _FLASH_3 and (reason := self._why_not_flash_3(setup)):
            return f"{reason}. {instead}"
        if value in (_FLASH_2, _FLASH_3) and setup.precision == "fp32":
            return f"it needs bf16 or fp16. {instead}"
        return None

    def for_dry_run(self, value: Value) -> tuple[Value, Caveat | None]:
        if value in (_FLASH_2, _FLASH_3):
            return "sdpa", None  # whose flash kernel keeps the same tensors, and needs no package
        return value, None

    def is_flash_3(self, candidate: Knobs) -> bool:
        """Tells whether a candidate has the kernel that was written for Hopper."""
        return candidate.get(self.name) == _FLASH_3

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if candidate.get(self.name) == "eager" and "sdpa" in setup.facts.attentions:
            return {"activations": "sdpa"}
        return {}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return [f'attention: load the model with attn_implementation="{candidate[self.name]}", and set use_cache=False']

    def choices(self, earlier: Knobs, space: "Space") -> list[Value]:
        values = space.values[self.name]
        is_split = space.setup.dims_of(earlier).sequence > 1
        return [value for value in values if value != "eager" or not is_split] or values

    def _why_not_flash_3(self, setup: Setup) -> str | None:
        if setup.script and setup.script.survey.knobs.get(self.name) == _FLASH_3:
            return None
        if not setup.hardware.has_flash_attention_3:
            return "it needs the flash-attn-3 package and a GPU that supports it"
        if not setup.capabilities.knows_flash_attention_3:
            return f"{setup.capabilities.library('transformers')} does not know it"
        if setup.recipe == "llama-factory":
            return f"{setup.recipe} has no setting for it"
        return setup.facts.refusal(self.name, _FLASH_3)


ATTENTION = Attention()
KNOBS = (ATTENTION,)
