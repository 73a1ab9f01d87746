"""How a language model gets from its last hidden state to its loss."""

from typing import TYPE_CHECKING

from autotune.knobs.families import liger
from autotune.knobs.families.liger import LIGER
from autotune.knobs.families.tensor_parallel import has_own_splits
from autotune.knobs.kinds import WordKnob
from autotune.knobs.knob import SET_BY_OUR_CODE, Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.parallel import TENSOR_PARALLEL
from autotune.spec.preference import is_dpo
from autotune.spec.setup import Setup

if TYPE_CHECKING:
    from autotune.knobs.space import Space

STOCK, CHUNKED = "stock", "chunked"

_BYTES_OF_A_LOGIT = 3 * 4  # the stock loss holds three copies in fp32 at its peak
_BYTES_OF_A_CHECKPOINT = 2  # for each token, layer and hidden unit, which is the least that activations take
_WORTH_SAVING = 0.05  # of the limit, and of the activations
# For each fused loss, its file in `training/portable/` and the function there that applies it.
_CODE: dict[Value, tuple[str, str]] = {
    CHUNKED: ("chunked_loss", "chunk_the_loss"),
    LIGER: ("liger_loss", "use_liger_loss"),
}


class LossKernel(WordKnob):
    """Chooses between the model's own loss, which holds the logits of a whole batch, and two that never do."""

    name = liger.LOSS_KERNEL_KNOB
    meaning = (
        "The loss: the model's own (`stock`), or one that is fused with the head and keeps no logits. "
        "`chunked` runs anywhere, and `liger` needs a GPU and `liger-kernel`."
    )
    words = (STOCK, CHUNKED, LIGER)
    default = STOCK
    off_value = STOCK
    lean_value = CHUNKED
    usual_saving = 1.0
    shows_in_counted_work = True
    unexplained_speed = 0.05  # many small matrix products are less efficient than one large one
    step_order = 2

    def expand_auto(self, baseline: Value, setup: Setup) -> list[Value]:
        if not _logits_can_matter(setup):
            return [baseline]
        return [baseline, STOCK, *_fused_losses(setup)]

    def why_not(self, value: Value, setup: Setup) -> str | None:
        reason = None
        if value == LIGER:
            reason = liger.why_not_liger(self.name, value, setup) or _why_liger_overflows(setup)
        elif value == CHUNKED:
            reason = setup.facts.refusal(self.name, value)
            if not reason and setup.recipe:
                reason = f"{setup.recipe} has no setting for it"
        if not reason:
            return None
        is_chunked_possible = value == LIGER and not self.why_not(CHUNKED, setup)
        return f"{reason}. Use {CHUNKED if is_chunked_possible else STOCK}"

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        is_the_scripts = setup.script and setup.script.survey.knobs.get(self.name) == candidate[self.name]
        if not self.is_on(candidate) or candidate.get(TENSOR_PARALLEL, 1) == 1 or is_the_scripts:
            return None
        if setup.facts.tensor_splits and not has_own_splits(setup):  # then we write the splits, and leave the head out
            return None
        return (
            f"{self.name}={candidate[self.name]} needs the whole output head, which {TENSOR_PARALLEL} may split here. "
            f"Use {self.name}={STOCK} or {TENSOR_PARALLEL}=1"
        )

    def why_not_installed(self, space: "Space") -> str | None:
        return liger.why_no_package(self.name, LIGER, space)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        possible = [value for value in _fused_losses(setup) if not self.why_not(value, setup)]
        if self.is_on(candidate) or not possible:
            return {}
        return {"logits": possible[0]}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        if self.is_on(candidate) and is_dpo(setup.task):  # our own patch serves only a next-token loss
            return [f"{self.name}: use a trainer that keeps no logits, such as the DPOTrainer of TRL 1.20"]
        return [f"{self.name}: {SET_BY_OUR_CODE}"] if self.is_on(candidate) else []

    def trainer_arguments(self, candidate: Candidate, config: Config, setup: Setup) -> Config | None:
        return None if candidate[self.name] == CHUNKED else liger.liger_arguments(candidate, setup)

    def model_code(self, value: Value) -> list[str]:
        return [f"{_CODE[value][1]}(model)"] if value in _CODE else []

    def portable_modules(self, value: Value) -> list[str]:
        return [_CODE[value][0]] if value in _CODE else []


def _why_liger_overflows(setup: Setup) -> str | None:
    is_the_scripts = setup.script and setup.script.survey.knobs.get(liger.LOSS_KERNEL_KNOB) == LIGER
    if setup.precision != "fp16" or setup.lora or is_the_scripts:
        return None
    return "Liger sums the head's gradient over all tokens in fp16, where it can overflow whatever the loss scale"


def _fused_losses(setup: Setup) -> list[Value]:
    return [CHUNKED, LIGER] if liger.has_liger(setup) else [CHUNKED]


def _logits_can_matter(setup: Setup) -> bool:
    """Tells whether the logits of the largest micro batch are worth saving, beside the limit and the activations."""
    facts = setup.facts
    if not facts.vocabulary or not setup.memory_bytes:
        return False
    logits_of_a_token = _BYTES_OF_A_LOGIT * facts.vocabulary
    activations_of_a_token = _BYTES_OF_A_CHECKPOINT * facts.hidden_size * facts.layers
    tokens = setup.tokens_per_update / setup.dims.ranks
    is_large = logits_of_a_token * tokens > _WORTH_SAVING * setup.memory_bytes
    return is_large and logits_of_a_token > _WORTH_SAVING * activations_of_a_token


LOSS_KERNEL = LossKernel()
KNOBS = (LOSS_KERNEL,)
