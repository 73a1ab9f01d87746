"""Evidence that a config really trains: weights that change, and a start that is the same under every config."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
import torch

from autotune.spec.data import Config
from autotune.spec.optimizer_config import optimizer_is_a_knob
from autotune.training.layers import width_of
from autotune.training.models.quantized.counting import plain_parameters

_Setting = tuple[object, str, Any]  # a module or a config, the name of one of its attributes, and the value

_SAMPLED_WEIGHTS = 256  # of each parameter: enough to see it change, and cheap to copy
# The check's learning rate. An update moves a layer's output in proportion to its width, so the rate falls with that.
_MAX_CHECK_RATE = 1e-3
_CHECK_RATE_TIMES_WIDTH = 0.1


def sample_weights(model: torch.nn.Module) -> list[float]:
    """Gives a few values of each parameter that this rank holds. Packed ones may read as NaN, which equals nothing."""
    shards = [getattr(parameter, "ds_tensor", parameter).detach() for parameter in plain_parameters(model).values()]
    return [value for shard in shards for value in shard.reshape(-1)[:_SAMPLED_WEIGHTS].tolist()]


def switch_off_randomness(config: Any) -> None:
    """Sets dropout and the jitter of routers to 0 in a Hugging Face config."""
    _switch_off(_settings_in([config, config.get_text_config()]))


def switch_off_dropout(model: torch.nn.Module) -> None:
    """Sets dropout to 0 in a model that is already built."""
    _switch_off(_settings_in(model.modules()))


@contextlib.contextmanager
def without_randomness(model: torch.nn.Module) -> Iterator[None]:
    """Switches off all that is random in a model's forward pass, and afterwards on again."""
    configs = [module.config for module in model.modules() if hasattr(getattr(module, "config", None), "to_dict")]
    settings = _settings_in([*model.modules(), *configs])
    _switch_off(settings)
    yield
    for owner, name, value in settings:
        setattr(owner, name, value)


def _settings_in(owners: Iterable[object]) -> list[_Setting]:
    return [(owner, name, getattr(owner, name)) for owner in owners for name in _sources_of_randomness(owner)]


def _switch_off(settings: list[_Setting]) -> None:
    for owner, name, value in settings:
        setattr(owner, name, type(value)(0))


def _sources_of_randomness(owner: object) -> list[str]:
    """Names the attributes of a module or a config that hold a rate of dropout or the like."""
    if isinstance(owner, torch.nn.modules.dropout._DropoutNd):
        return ["p"]
    names = []
    for name, value in vars(owner).items():
        is_a_rate = isinstance(value, float) and ("drop" in name or "jitter" in name)
        if is_a_rate or name == "apply_spec_augment":  # which masks a speech model's audio at random
            names.append(name)
    return names


def seed_by_name(model: torch.nn.Module) -> None:
    """Initializes each parameter from its name, because under zero.Init one seed for all gives other weights.

    Quantized layers keep their weights, which are never made under zero.Init.
    """
    for name, parameter in plain_parameters(model).items():
        with torch.no_grad(), deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            if parameter.dim() > 1:
                generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
                parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
            else:
                parameter.fill_(0 if name.endswith("bias") else 1)


def check_options(model: torch.nn.Module, ds_config: Config) -> Config:
    """Gives the optimizer's options for a check: a rate at which the loss falls within a few updates, yet smoothly."""
    if not optimizer_is_a_knob(ds_config):
        return {}
    return {"lr": min(_MAX_CHECK_RATE, _CHECK_RATE_TIMES_WIDTH / width_of(model))}
