"""A model's miniature: a few of its layers, and the same share of its vocabulary.

Every part of a step shrinks alike, so a miniature's time is that share of the whole model's. Its dry run costs about
as much for a deep model as for a shallow one.
"""

import math
from typing import Any

from autotune.knobs.families.checkpointing import CHECKPOINTING
from autotune.knobs.families.zero import (
    MAX_LIVE_PARAMETERS,
    MAX_REUSE_DISTANCE,
    PREFETCH_BUCKET_SIZE,
    REDUCE_BUCKET_SIZE,
)
from autotune.knobs.registry import knobs_in
from autotune.spec.data import Candidate, Config
from autotune.spec.dry_run import Miniature
from autotune.spec.setup import Setup

_LAYERS = 4  # so that every second and every fourth can be checkpointed, and some are neither first nor last
_MIN_SCALE = 3  # with less to gain, the whole model is run
_VOCABULARY_STEP = 64  # the sizes of the head's products stay as well aligned as they were
# Keys of Hugging Face configs.
_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
)
_COUNTS_OF_SOME_LAYERS = ("first_k_dense_replace", "max_window_layers", "num_kv_shared_layers")
_PERIODS = ("sliding_window_pattern", "full_attention_interval", "decoder_sparse_step")


def miniature_of(setup: Setup, candidate: Candidate) -> tuple[Setup, Candidate, Miniature] | None:
    """Gives the job and the candidate in miniature, or None where the whole model must be run."""
    facts = setup.facts
    if setup.on_cpu or not setup.model or not facts.vocabulary:
        return None
    if facts.media:  # a tower has a depth and a length of its own, so it would not shrink alike
        return None
    if setup.generate:  # the cache of keys and values comes and goes within one phase, like a layer's temporaries
        return None
    period = math.lcm(_period_of(setup.model), CHECKPOINTING.every(candidate) or 1)
    scale = facts.layers / (period * math.ceil(_LAYERS / period))
    if scale < _MIN_SCALE:
        return None
    knobs = {knob.name: knob.in_miniature(candidate[knob.name], scale, setup) for knob in knobs_in(candidate)}

    def shrinking_of(name: str) -> float:
        return min(scale, int(candidate[name]) / int(knobs[name])) if knobs.get(name) else 1.0

    miniature = Miniature(
        scale=scale,
        bucket_scale=shrinking_of(REDUCE_BUCKET_SIZE.name),
        prefetch_scale=shrinking_of(MAX_LIVE_PARAMETERS.name) if knobs.get(PREFETCH_BUCKET_SIZE.name) else 1.0,
        reuse_scale=shrinking_of(MAX_REUSE_DISTANCE.name),
    )
    model = _shrunk(setup.model, facts.layers, facts.vocabulary, scale)
    return setup.model_copy(update={"model": model}), knobs, miniature


def _period_of(model: Config) -> int:
    """Gives the number of layers after which their kinds repeat, such as sliding and full attention."""
    text = model.get("text_config") or model
    kinds = text.get("layer_types")
    if kinds:
        return next(period for period in range(1, len(kinds) + 1) if kinds[period:] == kinds[:-period])
    return math.lcm(*(text[key] for key in _PERIODS if isinstance(text.get(key), int) and text[key] > 0))


def _shrunk(model: Config, layers: int, vocabulary: int, scale: float) -> Config:
    if model.get("text_config"):
        return model | {"text_config": _shrunk(model["text_config"], layers, vocabulary, scale)}
    shrunk: Config = {} if any(key in model for key in _DEPTHS) else {_DEPTHS[0]: round(layers / scale)}
    shrunk |= {key: _shrunk_value(key, value, layers, scale) for key, value in model.items()}
    # An odd number of steps is hardly ever the size of a layer's matrix too, with which it would be confused.
    steps = 2 * int(vocabulary / scale / _VOCABULARY_STEP / 2) + 1
    return shrunk | {"vocab_size": steps * _VOCABULARY_STEP + vocabulary % 8}


def _shrunk_value(key: str, value: Any, layers: int, scale: float) -> Any:
    if isinstance(value, int) and key in _DEPTHS + _COUNTS_OF_SOME_LAYERS:
        return round(value / scale)
    if isinstance(value, list) and len(value) == layers:  # it has something for each layer
        return value[: round(layers / scale)]
    if key.endswith("_token_id") and value is not None:
        return 0
    return value
