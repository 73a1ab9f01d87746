"""What makes two jobs the same job.

A job's default folder is named by a hash of its identity, and starting the job again resumes what is in that folder.
So a job keeps its identity in every later release, whatever keys and knobs have been added since.
"""

import hashlib
import json
import re

from autotune.inputs.command.words import secret_words
from autotune.inputs.job import Job
from autotune.inputs.own_code import own_code_digest
from autotune.inputs.sampler import sampler_name
from autotune.inputs.space_file import space_name
from autotune.knobs.knob import Listing
from autotune.knobs.registry import is_optional
from autotune.spec.data import Config

# The keys and the named spaces of release 0.1.0. Never add to these lists.
_FIRST_KEYS = {
    "command",
    "seq_len",
    "global_batch",
    "gpus",
    "memory",
    "host_memory",
    "precision",
    "baseline",
    "set",
    "lora_rank",
    "lora_targets",
    "optimizers",
    "generate",
    "nvme_path",
    "seed",
}
_FIRST_SPACES = {"default", "low_memory", "quick", "zero3"}

# These may change between one start of a run and the next.
_FREE_KEYS = {"gpu", "tokens", "price", "warm_start", "trials", "time", "trial_timeout", "out", "ray_address", "server"}
# These name files or functions, which count by their content.
_CONTENT_KEYS = {"model", "batches", "loss", "base", "space"}

_HASH_LENGTH = 8  # hex digits in a folder's name
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+\.?\d*[eE][-+]?\d+)")
_HASHED = "hashed:"  # stands before the hash that is stored for a secret


def identity_of(job: Job, model: Config, base: Config, listing: Listing, code_digest: str | None) -> Config:
    """Gives the job's identity as plain JSON data. A key that came after the first release counts only if it is set."""
    first_keys = job.model_dump(include=_FIRST_KEYS)
    named = job.model_copy(update={"sampler": sampler_name(job.sampler)})
    later_keys = named.model_dump(exclude=_FIRST_KEYS | _FREE_KEYS | _CONTENT_KEYS, exclude_defaults=True)
    code = code_digest or own_code_digest(job, model)
    content = {"model": model, "base": base, "space": _space_identity(job.space, listing), "code": code}
    return dict(json.loads(json.dumps(first_keys | later_keys | content, default=str)))


def without_secrets(identity: Config) -> Config:
    """Gives an identity as it may be stored, in a folder that gets shared. Another secret still makes another job."""
    command = identity.get("command")
    if not isinstance(command, list):
        return identity
    words = [str(word) for word in command]
    secret = secret_words(words)
    return identity | {"command": [_hashed(word) if word in secret else word for word in words]}


def short_hash(identity: Config) -> str:
    """Gives the part of a default folder's name that tells jobs of one model apart."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return digest[:_HASH_LENGTH]


def released_identities(identity: Config) -> list[Config]:
    """Gives what else 0.1.0 may have made of the identity. In a config with comments, it read 1.0 as 1."""

    def as_released(text: str) -> float:
        number = float(text)
        return int(number) if number.is_integer() and abs(number) < 1e10 else number

    base = {"base": json.loads(json.dumps(identity["base"]), parse_float=as_released)}
    model = {"model": json.loads(json.dumps(identity["model"]), parse_float=as_released)}
    command = {"command": command_as_released(identity["command"])}
    return [identity | base, identity | model, identity | base | model, identity | command]


def command_as_released(words: list[str] | None) -> list[str] | None:
    """Gives a command as 0.1.0 read it from a YAML list, which turned 0.10 into 0.1."""
    if not words:
        return words
    return [str(float(word)) if _DECIMAL.fullmatch(word) else word for word in words]


def _hashed(assignment: str) -> str:
    name, _, value = assignment.partition("=")
    return assignment if value.startswith(_HASHED) else f"{name}={_HASHED}{short_hash({name: value})}"


def _space_identity(space: str | Config, listing: Listing) -> Listing | str:
    """A user's own space counts in full. Ours may gain lines, which must not make another job of one that names it."""
    named = space_name(space)
    if not named:
        return listing
    if named in _FIRST_SPACES:
        return {name: values for name, values in listing.items() if not is_optional(name)}
    return named
