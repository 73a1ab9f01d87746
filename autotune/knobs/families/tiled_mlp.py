"""MLPs that run on a few tokens at a time."""

from collections.abc import Sequence

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.kinds import FlagKnob
from autotune.knobs.knob import SET_BY_OUR_CODE, Knobs
from autotune.knobs.pressure import sequence_is_heavy
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.setup import Setup


class TiledMlp(FlagKnob):
    """Trades one more forward pass of each MLP for its activations, which are the largest in a layer."""

    name = "tiled_mlp"
    meaning = "Run each dense MLP on up to 16 tiles of tokens, and again in the backward pass."
    lean_value = False
    leanest_value = True
    usual_saving = 0.3
    shows_in_counted_work = True
    step_order = 3

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        return [False, True] if sequence_is_heavy(setup) else [False]

    def why_not(self, value: Value, setup: Setup) -> str | None:
        reason = setup.facts.refusal(self.name, value) if value else None
        return reason and f"{reason}. Use false"

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        has_frozen = setup.facts.trainable_parameters < setup.facts.parameters
        cannot_recompute = has_frozen and not setup.capabilities.can_recompute_frozen_parameters
        if self.is_on(candidate) and ZERO_STAGE.of(candidate) == 3 and cannot_recompute:
            library = setup.capabilities.library("deepspeed")
            return f"in stage 3, {library} cannot run {self.name} on frozen weights. Use a lower stage, or upgrade it"
        return None

    def neighbours(self, value: Value, choices: list[Value], is_towards_speed: bool) -> list[Value]:
        return [choice for choice in choices if choice != is_towards_speed]  # here it is off that is faster

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if self.is_on(candidate) or self.why_not(True, setup) or not sequence_is_heavy(setup):
            return {}
        return {"activations": True}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return [f"{self.name}: {SET_BY_OUR_CODE}"] if self.is_on(candidate) else []

    def model_code(self, value: Value) -> list[str]:
        return ["tile_the_mlps(model)"] if value else []

    def portable_modules(self, value: Value) -> list[str]:
        return ["tiled_mlp"] if value else []


TILED_MLP = TiledMlp()
KNOBS = (TILED_MLP,)
