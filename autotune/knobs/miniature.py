"""A model's miniature: a few of its layers, and the same share of its vocabulary and of a vision tower.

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
_TOWER = "vision_config"
_TOWERS_DEPTHS = ("depth", "num_hidden_layers")
_TEXT_TOKENS = ("pad_", "bos_", "eos_", "sep_", "decoder_start_")  # those for images are moved as the model is built
_COUNTS_OF_SOME_LAYERS = ("first_k_dense_replace", "max_window_layers", "num_kv_shared_layers")
_PERIODS = ("sliding_window_pattern", "full_attention_interval", "decoder_sparse_step")


def miniature_of(setup: Setup, candidate: Candidate) -> tuple[Setup, Candidate, Miniature] | None:
    """Gives the job and the candidate in miniature, or None where the whole model must be run."""
    facts = setup.facts
    if setup.on_cpu or not setup.model or not facts.vocabulary:
        return None
    layers = _language_layers(setup)
    if not layers:
        return None
    if setup.generate:  # the cache of keys and values comes and goes within one phase, like a layer's temporaries
        return None
    period = math.lcm(_period_of(setup.model), CHECKPOINTING.every(candidate) or 1)
    scale = layers / (period * math.ceil(_LAYERS / period))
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
    model = _shrunk(setup.model, layers, facts.vocabulary, scale)
    if facts.media:
        model[_TOWER] = _shrunk_tower(setup.model[_TOWER], scale)
    return setup.model_copy(update={"model": model}), knobs, miniature


def _language_layers(setup: Setup) -> int | None:
    """Gives the layers beside those of a vision tower, or None if the model has a part that cannot be shrunk."""
    if not setup.facts.media:
        return setup.facts.layers
    tower = setup.model.get(_TOWER) or {}
    depths = [tower[key] for key in _TOWERS_DEPTHS if key in tower]
    if setup.facts.media != ["images"] or not depths:
        return None
    text = setup.model.get("text_config") or setup.model
    return int(text.get(_DEPTHS[0]) or setup.facts.layers - depths[0])


def _shrunk_tower(tower: Config, scale: float) -> Config:
    """A tower keeps at least one layer, and loses what is attached to particular ones."""
    shrunk: Config = {key: max(1, round(tower[key] / scale)) for key in _TOWERS_DEPTHS if key in tower}
    return tower | shrunk | {key: [] for key in tower if key.endswith("_indexes")}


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
    if key.startswith(_TEXT_TOKENS) and key.endswith("_token_id") and value is not None:
        return 0
    return value
