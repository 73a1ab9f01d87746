"""Finding a Hugging Face model's config. Its weights are never needed."""

import json
import math
from pathlib import Path
from typing import Any

from autotune.inputs.text.files import read_json
from autotune.spec.data import Config
from autotune.spec.errors import BadInput

_HUB_TIMEOUT_SECONDS = 10  # as the Hub's own client allows for this request


def read_model_config(model: str | Config) -> Config:
    """Gives the config of a model that is named by a Hub id or a path, or is given by its content."""
    config = model if isinstance(model, dict) else read_json(_locate(model))
    if not isinstance(config.get("model_type"), str):
        raise BadInput("model: its config has no 'model_type'. Add one, like llama.")
    return dict(_as_strict_json(_without_hub_kernels(config)))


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
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise BadInput(f"model: the folder '{model}' has no config.json. Give the folder that holds one.")
        return path / "config.json"
    if model.startswith((".", "/")) or model.count("/") > 1:
        raise BadInput(f"model: there is no folder '{model}'. Give a folder with a config.json, or a Hub id.")
    return _download(model)


def _download(model: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json")
        if isinstance(cached, str):
            return Path(cached)
        _ask_once(model)
        return Path(hf_hub_download(model, "config.json"))
    except errors.GatedRepoError:
        raise BadInput(f"model: '{model}' is gated. Accept its terms on the Hub, and run `hf auth login`.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError):
        problem = "the Hub gives no config for it. Check the spelling, or run `hf auth login` for a private model"
    except Exception as error:  # each HTTP client has errors of its own
        problem = f"the Hub cannot be reached ({type(error).__name__}). Give a folder with its config.json"
    raise BadInput(f"model: '{model}' is not a folder, and {problem}.")


def _ask_once(model: str) -> None:
    """Fails at once without a network, where the download itself would retry for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    get_hf_file_metadata(hf_hub_url(model, "config.json"), timeout=_HUB_TIMEOUT_SECONDS)
