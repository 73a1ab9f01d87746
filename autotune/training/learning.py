"""Evidence that a config really trains: weights that change, and a start that is the same under every config."""

import zlib
from typing import Any

import deepspeed
import torch

from autotune.spec.data import Config
from autotune.spec.optimizer_config import optimizer_is_a_knob
from autotune.training.layers import width_of
from autotune.training.models.quantized.counting import plain_parameters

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
    for part in (config, config.get_text_config()):
        for key, value in part.to_dict().items():
            if isinstance(value, float) and ("drop" in key or "jitter" in key):
                setattr(part, key, 0.0)


def switch_off_dropout(model: torch.nn.Module) -> None:
    """Sets dropout to 0 in a model that is already built."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for key, value in vars(module).items():
            if isinstance(value, float) and "drop" in key:
                setattr(module, key, 0.0)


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
