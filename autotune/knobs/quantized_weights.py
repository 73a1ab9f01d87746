"""What a model's quantized weights rule out, beyond the knobs that ask the model themselves."""

from autotune.spec.data import Candidate, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import BadInput
from autotune.spec.setup import Setup

_QUANTIZING_KEYS = ("zero_quantized_weights", "zero_quantized_nontrainable_weights")


def stage_3_shards_the_weights(setup: Setup) -> bool:
    """The weights of GPTQ and AWQ are buffers, which it leaves whole."""
    methods = (get_key(setup.model, f"{part}quantization_config.quant_method") for part in ("", "text_config."))
    return not any(str(method).lower() in ("gptq", "awq") for method in methods)


def check_precision(setup: Setup) -> None:
    """Refuses a precision under which no candidate would train the user's weights."""
    if reason := setup.facts.refusal("precision", setup.precision):
        raise BadInput(f"precision: {reason}.")


def why_not_with_weights(candidate: Candidate, setup: Setup) -> str | None:
    """Says why stage 3, as the candidate and the base config set it up, cannot hold the weights."""
    if candidate.get("zero_stage") != 3:
        return None
    for key in _QUANTIZING_KEYS:
        if get_key(setup.base, f"{ZERO}.{key}") and (reason := setup.facts.refusal(key, True)):
            return f"under zero_stage=3, {key} {reason}. Remove it from the base config"
    device = candidate.get("offload_param")
    reason = setup.facts.refusal("offload_param", device)
    return reason and f"offload_param={device} cannot run, because {reason}"
