"""Finding a Hugging Face model's config. Its weights are never needed."""

import json
import math
from pathlib import Path
from typing import Any

from autotune.inputs.hub import download_config
from autotune.inputs.model_size import check_model_size
from autotune.inputs.other_formats import about_config, about_file, about_folder
from autotune.inputs.text.files import read_json
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, BadKey
from autotune.spec.limits import MAX_NAME_BYTES


def read_model_config(model: str | Config) -> Config:
    """Gives the config of a model that is named by a Hub id or a path, or is given by its content."""
    if isinstance(model, dict):
        return _checked(model, "model")
    path = _locate(model)
    return _checked(read_json(path), f"model: {path if Path(model).exists() else model}")


def _checked(given: Config, place: str) -> Config:
    config = dict(_as_strict_json(_without_hub_kernels(given)))
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise BadInput(f"{place}: {about_config(config)}")
    if len(model_type) > MAX_NAME_BYTES:
        raise BadInput(f"{place}: model_type: is past the limit of {MAX_NAME_BYTES} characters. Check it for a slip.")
    try:
        check_model_size(config)
    except BadKey as error:
        raise BadInput(f"{place}: {error}") from None
    return config


def _as_strict_json(value: Any) -> Any:
    """Infinity, as in Mamba's configs, is written the way that transformers writes it."""
    if isinstance(value, dict):
        if "__float__" in value:
            return value
        return {key: _as_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_strict_json(item) for item in value]
    if value in ("Infinity", "-Infinity"):  # as Hjson and YAML read the bare word
        return {"__float__": value}
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    return value


def _without_hub_kernels(config: Config) -> Config:
    """transformers would download and run the code of an implementation that is named by a Hub id."""
    kept = {}
    for key, value in config.items():
        if "implementation" in str(key) and "/" in str(value):
            continue
        kept[key] = _without_hub_kernels(value) if isinstance(value, dict) else value
    return kept


def _locate(model: str) -> Path:
    path = Path(model)
    if path.is_file() and (problem := about_file(path)):
        raise BadInput(f"model: '{model}' {problem}")
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise BadInput(f"model: the folder '{model}' {about_folder(path)}")
        return path / "config.json"
    if model.startswith((".", "/")) or model.count("/") > 1:
        raise BadInput(f"model: there is no folder '{model}'. Give a folder with a config.json, or a Hub id.")
    return download_config(model)
