"""The value of a job's `sampler`: a name, or in Python any of Optuna's samplers."""

from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from autotune.spec.errors import BadInput, plain_word, suggest
from autotune.spec.samplers import SAMPLERS


def _parse_sampler(value: object) -> object:
    if isinstance(value, type):
        raise BadInput(f"{value.__name__} is a class. Give a sampler, such as {value.__name__}().")
    # Optuna is slow to import, so its samplers are known by the name of their base class.
    if any(base.__name__ == "BaseSampler" and base.__module__.startswith("optuna") for base in type(value).__mro__):
        return value
    name = plain_word(value)
    if name not in SAMPLERS:
        raise BadInput(f"'{value}' is not a sampler. {suggest(name, SAMPLERS)}")
    return name


def sampler_name(sampler: object) -> str:
    """Gives a sampler's name, or that of its class."""
    return sampler if isinstance(sampler, str) else type(sampler).__name__


SamplerOrName = Annotated[Any, BeforeValidator(_parse_sampler), WithJsonSchema({"enum": list(SAMPLERS)})]
