"""Turns the contents of a config.json into transformers' config."""

import copy
import difflib
import re
from typing import Any

import transformers

from autotune.spec.data import Config
from autotune.spec.errors import SCRIPT_ROUTE, BadInput
from autotune.spec.own_code import AUTO_CONFIG, code_references
from autotune.spec.task import Modelled, Task
from autotune.training.compat.transformers_api import decoded
from autotune.training.models import own_code
from autotune.training.models.config_keys import ignored_keys

_LIKENESS_OF_A_SLIP = 0.85  # one letter in five is left out
_MOST_KEYS_NAMED = 8


def read_config(model: Config, task: Task | None) -> Any:
    """Gives the config object of a model."""
    place = task.code if task else None
    references = code_references(model.get("auto_map"))
    content = decoded(copy.deepcopy(model))  # some classes change the sections that they are given
    if place and AUTO_CONFIG in references:
        config = own_code.load_class(references[AUTO_CONFIG], place).from_dict(content)
    elif model["model_type"] in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[model["model_type"]].from_dict(content)
    else:
        raise BadInput(_about_unknown_type(model))
    if place and references:
        config.name_or_path = place  # where the code looks for its other files
    config.use_cache = False
    config.get_text_config().use_cache = False
    return config


def own_class(config: Any, task: Task | None) -> Any:
    """Gives the model's class from its own code, or None if it has none that may run."""
    if not task or not task.code:
        return None
    return own_code.model_class(config, task.code)


def describe_config(model: Config, task: Task | None) -> Modelled:
    """Says whose code builds the model, and which keys have no effect. Raises `BadInput` for one that was misnamed."""
    if task is None:
        return Modelled()
    config = read_config(model, task)
    model_class = own_class(config, task)
    notes = []
    if not model_class and code_references(model.get("auto_map")) and not task.code:
        notes.append("The model has code of its own, and transformers' was used. --trust-remote-code takes its own.")
    ignored = ignored_keys(model, config, model_class)
    if ignored:
        more = len(ignored) - _MOST_KEYS_NAMED
        names = ", ".join(ignored[:_MOST_KEYS_NAMED]) + (f" and {more} more" if more > 0 else "")
        notes.append(f"{type(config).__name__} ignores these keys of the model's config: {names}.")
    return Modelled(assumed=["the model's own code"] if model_class else [], notes=notes)


def _about_unknown_type(model: Config) -> str:
    model_type = model["model_type"]
    if AUTO_CONFIG in code_references(model.get("auto_map")):
        return f"'{model_type}' needs its own code, which its auto_map names. Give --trust-remote-code to let that run."
    unknown = f"transformers {transformers.__version__} has no model_type '{model_type}'."
    meant = _misspelt_type(model)
    if meant:
        return f"{unknown} Did you mean '{meant}'?"
    return (
        f"{unknown} If a newer one has it, name an environment with that by --python. If it comes with its own code, "
        f"give its folder or Hub id with --trust-remote-code. Otherwise {SCRIPT_ROUTE}"
    )


def _misspelt_type(model: Config) -> str | None:
    """Gives the model_type that a person mistyped. A name that is only like it, as qwen2 is like qwen, is another."""
    typed = _bare(model["model_type"])
    known = {_bare(name): name for name in transformers.CONFIG_MAPPING}
    if typed in known:
        return known[typed]
    classes = _bare(str(model.get("architectures") or ""))
    for near in difflib.get_close_matches(typed, known, cutoff=_LIKENESS_OF_A_SLIP):
        is_other_version = re.findall(r"\d", near) != re.findall(r"\d", typed) or typed.startswith(near)
        is_slip = abs(len(near) - len(typed)) <= 1 and not is_other_version and not near.startswith(typed)
        if is_slip and (classes.startswith(near) if classes else "transformers_version" not in model):
            return known[near]
    return None


def _bare(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
