"""Refuses a model that is past the limits by its config alone, before anything builds it.

Each architecture has its own names for its sizes, so keys are known by their form. What slips through here is
stopped as the model is built, in `training/probes/model.py`.
"""

import re
from typing import Any

from autotune.spec import limits
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, BadKey

_LAYER_COUNT = re.compile(r"(\w+_)?(n_layer|layers|layers_per_stack|(n|num)_blocks|depths?|block_repeats)")
_NOT_A_LAYER_COUNT = re.compile(r".*every.*|max_window_layers")  # a large number there means never
_ONE_ENTRY_A_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern")
_EXPERT_COUNT = re.compile(r"(\w+_)?(experts|expert_num)")
_HEAD_COUNT = re.compile(r"(\w+_)?(n_head|heads)")

_WIDTH_KEYS = ("hidden_size", "n_embd", "n_embed", "d_model", "emb_dim")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
# Where a model has both, the experts have the first and only its dense layers the second.
_FEED_FORWARD_KEYS = ("moe_intermediate_size", "intermediate_size", "n_inner", "d_ff", "ffn_dim", "ffn_hidden_size")
_EXPERT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts")


def check_model_size(config: Config, section: str = "") -> None:
    """Raises `BadKey` if the config, or one nested in it, is past a limit. `section` is its dotted key and a dot."""
    for key, value in config.items():
        try:
            _check_count(str(key), value)
        except BadInput as error:
            raise BadKey(f"{section}{key}", str(error)) from None
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                check_model_size(item, f"{section}{key}.")
    _check_parameters(config, section)


def _check_count(key: str, value: Any) -> None:
    if key in _ONE_ENTRY_A_LAYER and isinstance(value, list | str):
        limits.check_limit(len(value), limits.MAX_LAYERS, "layers")
    elif key == "attention_types":  # GPT-Neo's, such as [[["global", "local"], 12]]
        limits.check_limit(_largest(value), limits.MAX_LAYERS, "layers")
    elif len(key) > limits.MAX_NAME_BYTES:  # no size has such a name, and matching it would be slow
        return
    elif _LAYER_COUNT.fullmatch(key) and not _NOT_A_LAYER_COUNT.fullmatch(key):
        limits.check_limit(_largest(value), limits.MAX_LAYERS, "layers")
    elif _EXPERT_COUNT.fullmatch(key):
        limits.check_limit(_largest(value), limits.MAX_EXPERTS, "experts")
    elif _HEAD_COUNT.fullmatch(key):
        limits.check_limit(_largest(value), limits.MAX_HEADS, "attention heads")


def _largest(value: Any) -> int:
    """Gives a count, or the largest in a list that has one for each stage or layer. Anything else gives 0."""
    if isinstance(value, list):
        return max(map(_largest, value), default=0)
    return max(0, int(value)) if isinstance(value, int | float) else 0


def _check_parameters(config: Config, section: str) -> None:
    """Counts the embedding, and in each layer one matrix of attention and one of each expert. A model has more."""
    kinds = (_WIDTH_KEYS, ("vocab_size",), _DEPTH_KEYS, _FEED_FORWARD_KEYS, _EXPERT_KEYS)
    keys = [_first_stated(config, names) for names in kinds]
    width, vocabulary, layers, feed_forward, experts = (_largest(config.get(key)) or 1 for key in keys)
    parameters = width * (vocabulary + layers * (width + feed_forward * experts))
    try:
        limits.check_limit(parameters, limits.MAX_PARAMETERS, "parameters")
    except BadInput as error:
        largest_key = max(keys, key=lambda key: _largest(config.get(key)))
        raise BadKey(f"{section}{largest_key}", f"makes the model too large: at least {error}") from None


def _first_stated(config: Config, names: tuple[str, ...]) -> str:
    return next((name for name in names if _largest(config.get(name))), names[0])
