"""Finds the keys of a model's config that have no effect.

A config class keeps any key that it is given. One has an effect if it is a field, if the class turns it into one, or
if the model's code reads it, as many read `head_dim` without having such a field.
"""

import difflib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from autotune.spec.data import Config
from autotune.spec.errors import BadInput

# What transformers reads outside a model's own files.
_READ_FOR_ALL = {"auto_map", "quantization_config", "rope_scaling", "rope_theta", "partial_rotary_factor", "is_causal"}
# What tools and earlier releases of transformers write into a config, and nobody expects to shape a model.
_BOOKKEEPING = re.compile(
    r"_.*|.*(_token_ids?|_token_index|_version|_config_path|_name_or_path)|(tokenizer|processor)_class|(unsloth|summary)_.*"
    r"|transformers\.js_config|task_specific_params|finetuning_task|prefix|custom_pipelines|sentence_transformers"
    r"|(force|forced|suppress|begin_suppress)_.*|(gradient|activation)_checkpointing|use_cache|cache_implementation"
    r"|output_past|n_ctx|pretraining_tp|ignore_index|is_decoder|add_cross_attention|cross_attention_hidden_size"
    r"|pruned_heads|tie_encoder_decoder|tf_legacy_loss|torchscript|use_bfloat16|model_type|is_llama_config"
    r"|n_positions|position_embedding_type|max_window_layers|tie_weights_|directionality|pooler_.*|ep_size"
)
# The sizes that make a model, with what other architectures and libraries call them.
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth")
_HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "heads")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "n_experts", "experts")
_OTHER_NAMES = {
    **dict.fromkeys(_LAYERS, _LAYERS),
    **dict.fromkeys(_HEADS, _HEADS),
    **dict.fromkeys(_EXPERTS, _EXPERTS),
    "hidden_size": ("hidden_dim", "hidden", "d_model", "n_embd", "n_embed", "dim"),
    "intermediate_size": ("intermediate_dim", "ffn_hidden_size", "ffn_dim", "ffn_size", "d_ff", "n_inner"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "n_head_kv", "kv_heads", "num_query_groups"),
    "vocab_size": ("vocab", "n_vocab", "vocabulary_size"),
}
_LIKENESS_OF_A_SLIP = 0.85
_READ_BY_A_CONFIG = re.compile(r"""["'](\w+)["']""")
_READ_BY_A_MODEL = re.compile(r"""(?:config\.|attr\([^()]{0,80}?["'])(\w+)""")


class _Section(NamedTuple):
    """A config or a part of one, as it was given and as transformers read it."""

    prefix: str  # of its dotted keys
    given: Config
    config: Any


def ignored_keys(model: Config, config: Any, own_class: type | None = None) -> list[str]:
    """Gives the dotted keys of `model` that `config` ignores. Raises `BadInput` if one was meant for a field."""
    is_published = "transformers_version" in model
    sections = list(_sections(model, config, ""))
    kinds = [own_class, *(type(section.config) for section in sections)]
    read = set().union(*(_keys_in_code(kind) for kind in kinds if kind))
    # The code of a model in parts reads each part's fields, which says nothing about that key in another part.
    fields = {field for section in sections for field in _fields_of(section.config)}
    ignored = []
    for section in sections:
        for key, value in section.given.items():
            if _is_harmless(key, value, section.config) or key in read - fields:
                continue
            _refuse_if_misnamed(key, section, is_published)
            repeats_the_top = section.prefix and getattr(config, key, None) == value
            is_misplaced = any(key in _fields_of(part) for part in _parts_of(section.config).values())
            if is_misplaced or (key not in read and not repeats_the_top):
                ignored.append(f"{section.prefix}{key}")
    return ignored


def _sections(given: Config, config: Any, prefix: str) -> Iterator[_Section]:
    """Gives a config, and then those within it."""
    yield _Section(prefix, given, config)
    for name, part in _parts_of(config).items():
        given_part = given.get(name)
        yield from _sections(given_part if isinstance(given_part, dict) else {}, part, f"{prefix}{name}.")


def _refuse_if_misnamed(key: str, section: _Section, is_published: bool) -> None:
    """Looks for the field that was meant beside the key, and in the parts below it."""
    main_part = next(iter(_parts_of(section.config).values()), None)
    for place in _sections(section.given, section.config, section.prefix):
        field = _field_meant(key, section.given[key], place.config, place.given)
        # A saved config has all of its sizes, but may lack any other field because it is older than that field.
        is_lacking_a_size = field in _OTHER_NAMES and place.config is section.config
        # One that was saved by other code may have the sizes of its language model at the top, and no such part.
        is_lacking_a_part = key in _OTHER_NAMES and place.config is main_part and not place.given
        if field and (is_lacking_a_size or is_lacking_a_part or not is_published):
            meant = f"{place.prefix}{field}"
            raise BadInput(
                f"model: {section.prefix}{key}: has no effect, so the model would be built with "
                f"{meant}: {getattr(place.config, field, None)}. Write {meant} in its place."
            )


def _is_harmless(key: str, value: object, config: Any) -> bool:
    """Tells whether a key is a field or became one, says nothing, or repeats what a part of the config says."""
    if value is None or key not in vars(config) or key in _fields_of(config) or key in _parts_of(config):
        return True
    if key in _READ_FOR_ALL or _BOOKKEEPING.fullmatch(key):
        return True
    return any(getattr(part, key, None) == value for part in _parts_of(config).values())


def _field_meant(key: str, value: object, config: Any, given: Config) -> str | None:
    """Gives the field that is close to `key` and absent, if the model would differ with `value` in it."""
    fields = _fields_of(config)
    same_size = [field for field in fields if key in _OTHER_NAMES.get(field, ())]
    nearest = same_size or difflib.get_close_matches(key.lower(), fields, n=1, cutoff=_LIKENESS_OF_A_SLIP)
    present = {config.attribute_map.get(name, name) for name in given}
    if not nearest or any(config.attribute_map.get(field, field) in present for field in nearest):
        return None
    built = getattr(config, nearest[0], None)
    is_same_kind = isinstance(built, bool) == isinstance(value, bool) and not isinstance(value, dict)
    return nearest[0] if is_same_kind and built != value else None


def _parts_of(config: Any) -> dict[str, Any]:
    """Gives the configs within a config, such as its text_config, that one first."""
    parts = {name: part for name, part in vars(config).items() if isinstance(part, transformers.PretrainedConfig)}
    return dict(sorted(parts.items(), key=lambda item: item[0] != "text_config"))


def _fields_of(config: Any) -> list[str]:
    """Gives a config's fields and their aliases. They are a dataclass's in version 5, and parameters before that."""
    fields = list(config.attribute_map)
    for kind in type(config).__mro__[:-1]:
        fields += getattr(kind, "__dataclass_fields__", ())
        fields += inspect.signature(vars(kind).get("__init__", object.__init__)).parameters
    fields += vars(transformers.PretrainedConfig())
    return [field for field in dict.fromkeys(fields) if field not in ("self", "args", "kwargs")]


def _keys_in_code(kind: type) -> set[str]:
    """Gives the keys that are read in the files beside a class, and beside those that it derives from."""
    folders = set()
    for base in kind.__mro__:
        if base.__module__.startswith(("transformers.models.", "transformers_modules.")):
            folders.add(Path(inspect.getfile(base)).parent)
    keys: set[str] = set()
    for path in (path for folder in folders for path in folder.glob("*.py")):
        if path.name.startswith(("convert", "modular", "tokenization", "modeling_tf", "modeling_flax")):
            continue
        source = path.read_text(encoding="utf-8", errors="replace")
        keys.update(_READ_BY_A_MODEL.findall(source))
        if path.name.startswith("config"):
            keys.update(_READ_BY_A_CONFIG.findall(source))
    return keys
