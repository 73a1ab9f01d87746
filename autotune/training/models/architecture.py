"""Chooses the class of a model."""

from typing import Any

import transformers

from autotune.spec.data import Config
from autotune.spec.errors import SCRIPT_ROUTE, BadInput
from autotune.spec.task import Modelled, Task
from autotune.training.models.config import own_class, read_config
from autotune.training.models.kinds import Kind, kind_by_name, kind_of, listed_classes
from autotune.training.models.token_ids import give_a_padding_token, move_into_vocabulary

# For a config that names no class, in the order in which they are tried.
_USUAL_KINDS = (Kind.CAUSAL, Kind.SEQ2SEQ, Kind.CTC, Kind.PAIRED, Kind.CLASSIFIER, Kind.BARE)


def model_class_and_config(model: Config, task: Task | None = None) -> tuple[Any, Any]:
    """Gives the class for the contents of a config.json, and the config to build it from.

    Without a task it is a stored run of release 0.1.0, which built a language model whatever the config named.
    """
    config = read_config(model, task)
    if getattr(config, "is_encoder_decoder", False) and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0  # a config of bare dimensions has none, and any token will do
    if task is None:
        model_class, config = _language_model(config)
    else:
        model_class = own_class(config, task)
        if not model_class:
            model_class = _named_class(config) or _class_of_type(config)
            config = _part_to_build(model_class, config)
        move_into_vocabulary(config)
        if kind_by_name(model_class.__name__) is Kind.CLASSIFIER:
            give_a_padding_token(config)
    unties_in_vain = model.get("tie_word_embeddings") is False and getattr(config, "tie_word_embeddings", False)
    return (as_loaded(model_class, model) if unties_in_vain else model_class), config


def as_loaded(model_class: Any, model: Config) -> Any:
    """Gives a class that has its own output head if the config.json unties it.

    transformers ties T5's head whatever the config says, and unties it only when it loads weights.
    """
    tied = getattr(model_class, "_tied_weights_keys", None)
    if model.get("tie_word_embeddings") is not False or not isinstance(tied, dict):
        return model_class
    still_tied = {key: source for key, source in tied.items() if not key.startswith("lm_head")}
    attributes = {"_tied_weights_keys": still_tied, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), attributes)


def describe_choice(model: Config, built: Any) -> Modelled:
    """Says where the class that was built is not plainly the one that the config.json names."""
    class_name = type(built).__name__
    names = model.get("architectures") or []
    if not names and kind_of(built) not in (Kind.CAUSAL, Kind.SEQ2SEQ):
        return Modelled(notes=[f"The config has no `architectures`, so the model is taken to be {class_name}."])
    if not names or class_name in names:
        return Modelled()
    is_respelt = class_name.lower() in map(str.lower, names)
    # ChatGLM's config names only its body, and its own code says which class holds that.
    is_its_own_choice = getattr(built, "_auto_class", None) and "For" not in names[0]
    if is_respelt or is_its_own_choice:
        return Modelled(assumed=[f"{class_name} in the place of {names[0]}, which this model_type does not have"])
    return Modelled(left_out=[f"whatever {names[0]} has beyond {class_name}, which was built in its place"])


def _part_to_build(model_class: Any, config: Any) -> Any:
    """A part keeps the quantization of the whole, as it does when transformers loads it."""
    part = _config_for(model_class, config) or config
    if getattr(config, "quantization_config", None):
        part.quantization_config = config.quantization_config
    return part


def _language_model(config: Any) -> tuple[Any, Any]:
    is_seq2seq = getattr(config, "is_encoder_decoder", False)
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_seq2seq:
        classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if type(config) not in classes:
        raise BadInput(f"'{config.model_type}' is neither a causal nor a sequence-to-sequence language model.")
    model_class = classes[type(config)]
    if not is_seq2seq and model_class.config_class is not type(config):
        config = config.get_text_config()  # the class is only the language part of a larger model
    return model_class, config


def _named_class(config: Any) -> Any:
    """Gives the first class of `architectures` that transformers has for this config."""
    classes = (_class_called(name, config) for name in config.architectures or [])
    return next((model_class for model_class in classes if _config_for(model_class, config)), None)


def _class_called(name: str, config: Any) -> Any:
    """Looks beside the config's class too, because transformers does not export every model."""
    if hasattr(transformers, name):
        return getattr(transformers, name)
    return getattr(getattr(transformers.models, type(config).__module__.split(".")[-2], None), name, None)


def _config_for(model_class: Any, config: Any) -> Any:
    """Gives the config, or the part of it, that the class is built from. None means that they do not go together."""
    parts = [config, *(getattr(config, key, None) for key in config.sub_configs)]
    wanted = getattr(model_class, "config_class", None)
    return next((part for part in parts if part is not None and type(part) is wanted), None)


def _class_of_type(config: Any) -> Any:
    """Gives the model type's own class, of the kind that `architectures` states or else of the usual one."""
    name = config.architectures[0] if config.architectures else None
    for kind in _kinds_to_try(name, config):
        listed = listed_classes(kind, config.model_type)
        classes = [getattr(transformers, each, None) for each in sorted(listed, key=lambda each: _differs(each, name))]
        whole = [model_class for model_class in classes if _config_for(model_class, config) is config]
        if whole:
            return whole[0]
    raise BadInput(_about_missing_class(name, config))


def _about_missing_class(name: str | None, config: Any) -> str:
    what = f"no class {name}" if name else "no class that we can train"
    missing = f"transformers {transformers.__version__} has {what} for the model_type '{config.model_type}'."
    if getattr(config, "auto_map", None):
        return f"{missing} It needs its own code, which its auto_map names. Give --trust-remote-code to let that run."
    return f"{missing} Correct `architectures`, or {SCRIPT_ROUTE}"


def _kinds_to_try(name: str | None, config: Any) -> tuple[Kind, ...]:
    is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
    generating = (Kind.SEQ2SEQ, Kind.CAUSAL) if is_encoder_decoder else (Kind.CAUSAL, Kind.SEQ2SEQ)
    if name is None:
        is_encoder = not is_encoder_decoder and not getattr(config, "is_decoder", False)
        return (Kind.MASKED, *_USUAL_KINDS) if is_encoder else (*generating, *_USUAL_KINDS)
    kind = kind_by_name(name)
    if kind is None:  # a head that we do not know must not be taken for none
        is_bare = name.lower() in map(str.lower, listed_classes(Kind.BARE, config.model_type))
        return (Kind.BARE,) if is_bare else ()
    return generating if kind is Kind.CAUSAL else (kind,)


def _differs(class_name: str, wanted: str | None) -> bool:
    """Tells whether two classes have different heads, as the classifiers of images and of texts do."""
    return wanted is not None and class_name.rpartition("For")[2] != wanted.rpartition("For")[2]
