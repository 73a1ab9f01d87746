"""Fetches a model's config.json from the Hugging Face Hub, and says truly why if it cannot."""

import contextlib
import itertools
import logging
import time
from pathlib import Path
from typing import Any

from autotune.inputs.other_formats import GGUF, OTHER_CONFIGS, about_config
from autotune.inputs.text.files import read_json
from autotune.spec.errors import SCRIPT_ROUTE, BadInput

_CONFIG = "config.json"
_TIMEOUT_SECONDS = 10  # as the Hub's own client allows for this request
_PATIENCE_SECONDS = 30  # for all tries; a service asks the Hub while its client waits, which it does for a minute
_FIRST_WAIT_SECONDS = 1  # each later one is twice as long
_UNKNOWN_MODEL_STATUSES = (401, 404)  # the Hub answers 401 where a private model could have that name
_BUSY_STATUSES = (408, 429)  # and all from 500 up
# By name, because the Hub's client is built on another HTTP library in each of its major versions.
_BROKEN_ANSWERS = ("ReadTimeout", "ReadError", "RemoteProtocolError", "ConnectionResetError", "ChunkedEncodingError")

_log = logging.getLogger(__name__)


def download_config(model: str) -> Path:
    """Gives the path of the config in the Hub's cache, or raises `BadInput`.

    The Hub's client can retry too, but waits as long as the Hub asks, which may be minutes, and also without a network.
    """
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    for tries in itertools.count(1):
        try:
            return _download(model)
        except Exception as error:  # each HTTP library has errors of its own
            trouble = _passing_trouble(error)
            if not trouble:
                raise _refusal(model, error) from None
            wait = max(_FIRST_WAIT_SECONDS * 2 ** (tries - 1), _asked_wait(error))
        if time.monotonic() + wait > give_up_at:
            break
        _log.warning("The Hub %s. Trying again in %g s.", trouble, wait)
        time.sleep(wait)
    raise BadInput(
        f"model: the Hub is busy or down, so it cannot give '{model}' now: it {trouble}. "
        "Try again later, or give a folder with its config.json."
    )


def _download(model: str, file: str = _CONFIG) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    cached = try_to_load_from_cache(model, file)
    if isinstance(cached, str):
        return Path(cached)
    # This fails at once without a network, where the download itself would retry for half a minute.
    get_hf_file_metadata(hf_hub_url(model, file), timeout=_TIMEOUT_SECONDS)
    return Path(hf_hub_download(model, file))


def _passing_trouble(error: BaseException) -> str | None:
    """Says what the Hub did, if another try may go better."""
    response = _response_of(error)
    if response is not None:
        is_busy = response.status_code in _BUSY_STATUSES or response.status_code >= 500
        return f"answered {response.status_code}" if is_busy else None
    for cause in _causes(error):
        if type(cause).__name__ in _BROKEN_ANSWERS:
            return f"did not answer in full ({type(cause).__name__})"
    return None


def _asked_wait(error: BaseException) -> int:
    response = _response_of(error)
    asked = "" if response is None else response.headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0


def _refusal(model: str, error: Exception) -> BadInput:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return BadInput(f"model: '{model}' is gated. Accept its terms on the Hub, and run `hf auth login`.")
    response = _response_of(error)
    status = None if response is None else response.status_code
    if status and isinstance(error, errors.EntryNotFoundError):  # the repository is there, and the file is not
        unknown = f"has no {_CONFIG}. Check the spelling. If it is right, {SCRIPT_ROUTE}"
        return BadInput(f"model: '{model}' {_about_other_format(model) or unknown}")
    if status in _UNKNOWN_MODEL_STATUSES or isinstance(error, errors.HFValidationError):
        problem = "the Hub gives no config for it. Check the spelling, or run `hf auth login` for a private model"
    elif status:
        problem = f"the Hub, or a proxy before it, refused with {status}. Give a folder with its config.json"
    else:
        problem = f"the Hub cannot be reached ({type(error).__name__}). Give a folder with its config.json"
    return BadInput(f"model: '{model}' is not a folder, and {problem}.")


def _about_other_format(model: str) -> str | None:
    """Says what a repository without a config.json holds, if its name or another small file tells."""
    if "gguf" in model.lower():
        return GGUF
    for file in OTHER_CONFIGS:
        with contextlib.suppress(Exception):  # the first refusal stands, whatever the Hub says to this
            return about_config(read_json(_download(model, file)))
    return None


def _response_of(error: BaseException) -> Any:
    """Gives the HTTP response that led to the error, or None if there was none."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _causes(error: BaseException) -> list[BaseException]:
    """Gives the error and those behind it. The download wraps the Hub's answer in an error about its cache."""
    causes = []
    cause: BaseException | None = error
    while cause and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    return causes
