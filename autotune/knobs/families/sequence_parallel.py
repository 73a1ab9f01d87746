"""Sequence parallelism: several ranks share each sequence, and so its activations and its logits."""

from autotune.knobs.families.attention import ATTENTION
from autotune.knobs.knob import SET_BY_OUR_CODE, Knobs
from autotune.knobs.layout import LayoutKnob
from autotune.knobs.pressure import sequence_is_heavy
from autotune.spec import parallel
from autotune.spec.data import Candidate, Config, Value, get_key
from autotune.spec.deepspeed_keys import LAYOUT_KEYS, MESH_KEY
from autotune.spec.setup import Setup

SIZE_KEY = LAYOUT_KEYS[parallel.SEQUENCE_PARALLEL]  # by itself it only tells DeepSpeed how to count the global batch


class SequenceParallel(LayoutKnob):
    """Sets the number of ranks that share a sequence. Accumulation grows by as much, so the global batch stays."""

    name = parallel.SEQUENCE_PARALLEL
    meaning = "Ranks among which each sequence is split (Ulysses). Accumulation follows, so the global batch stays."
    leanest_value = 1 << 30  # the search takes the space's nearest value, which is its largest
    step_order = 5
    usual_saving = 0.4

    def can_matter(self, setup: Setup) -> bool:
        has_too_few_samples = setup.global_batch % setup.gpus != 0
        return sequence_is_heavy(setup) or has_too_few_samples

    def why_not_size(self, size: int, setup: Setup) -> str | None:
        if self._is_the_scripts_own(setup):
            return None
        if set(setup.facts.attentions) <= {"eager"}:
            return "this model has only eager attention, which cannot be split"
        return _why_not_heads(size, setup.facts.attention_heads, setup.facts.key_value_heads)

    def why_not_beside(self, knobs: Knobs, setup: Setup) -> str | None:
        dims, facts = setup.dims_of(knobs), setup.facts
        if knobs.get(ATTENTION.name) == "eager":
            return f"{self.name}={dims.sequence} cannot split eager attention. Use attention=sdpa"
        if "autosp" in str(get_key(setup.base, "compile.passes")) and not self._is_the_scripts_own(setup):
            return "DeepSpeed's autosp is not modelled. Take it out of compile.passes, or tune your script"
        if dims.tensor == 1 or not facts.attention_heads or not facts.key_value_heads:
            return None
        reason = _why_not_heads(
            dims.sequence, facts.attention_heads // dims.tensor, max(1, facts.key_value_heads // dims.tensor)
        )
        return reason and f"{self.name}={dims.sequence}: {reason} that tensor_parallel={dims.tensor} leaves to a rank"

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        size = 2 * self.of(candidate)
        if setup.facts.refusal(self.name, size) or self.why_not_size(size, setup):
            return {}
        return dict.fromkeys(("activations", "logits"), size)

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        if self.name not in candidate or self._is_the_scripts_own(setup):
            return
        if self.of(candidate) == (config.get(SIZE_KEY) or 1):  # the user's own code may need their keys as they are
            return
        config.pop(MESH_KEY, None)
        config.pop(SIZE_KEY, None)
        if self.is_on(candidate):
            config[SIZE_KEY] = self.of(candidate)

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return [f"{self.name}: {SET_BY_OUR_CODE}. Pass labels to the model"] if self.is_on(candidate) else []

    def model_code(self, value: Value) -> list[str]:
        tensor_size = 'CONFIG.get("tensor_parallel", {}).get("autotp_size") or 1'
        return [f"split_sequences(model, {value}, {tensor_size})"] if int(value) > 1 else []

    def portable_modules(self, value: Value) -> list[str]:
        return ["sequence_parallel"] if int(value) > 1 else []

    def _is_the_scripts_own(self, setup: Setup) -> bool:
        return setup.script is not None and self.is_on(setup.layout)


def _why_not_heads(size: int, heads: int | None, key_value_heads: int | None) -> str | None:
    """Each rank attends with its share of the heads. Key-value heads are repeated where there are too few."""
    if not heads or not key_value_heads:
        return "this model does not state its attention heads"
    if heads % size:
        return f"it does not divide the {heads} attention heads"
    if key_value_heads % size and size % key_value_heads:
        return f"it is neither a divisor nor a multiple of the {key_value_heads} key-value heads"
    return None


SEQUENCE_PARALLEL = SequenceParallel()
KNOBS = (SEQUENCE_PARALLEL,)
