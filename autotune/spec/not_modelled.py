"""What a base config asks for, and dry runs do not model.

A setting is not listed here if DeepSpeed's own code models it in a dry run, as for `bf16_master_weights_and_grads` and
`grad_accum_dtype`. Nor is one that does nothing by itself, as `activation_checkpointing` and `pipeline`, or one that a
knob stands for, as DeepCompile and NVMe offload.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from autotune.spec.data import Config, flatten, get_key, locate_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.facts import Hardware
from autotune.spec.optimizer_config import block_type
from autotune.spec.task import Modelled

_ONE_BIT_OPTIMIZERS = ("onebitadam", "zerooneadam", "onebitlamb")
_ADAMS_PARAMETERS = ("lr", "betas", "eps", "weight_decay")


def _is_present(_: Any) -> bool:
    """Even an empty section switches some features on."""
    return True


def _is_enabled(section: Any) -> bool:
    """Tells whether a section is enabled, or any section within it."""
    if not isinstance(section, dict):
        return False
    return any(value is True and key.split(".")[-1] == "enabled" for key, value in flatten(section).items())


class _Feature(NamedTuple):
    name: str
    key: str
    is_on: Callable[[Any], bool] = bool  # by the key's value, which is not null
    needs_a_gpu: bool = False  # CPU ranks are dry-run with it


_FEATURES = (
    _Feature("ZeRO++'s quantized weights", f"{ZERO}.zero_quantized_weights"),
    _Feature("ZeRO++'s quantized frozen weights", f"{ZERO}.zero_quantized_nontrainable_weights"),
    _Feature("ZeRO++'s quantized gradients", f"{ZERO}.zero_quantized_gradients"),
    _Feature("ZenFlow", f"{ZERO}.zenflow", _is_present),
    _Feature("Reflow", f"{ZERO}.reflow", _is_present),
    _Feature("SuperOffload", f"{ZERO}.offload_optimizer.super_offload"),
    _Feature("autocast", "torch_autocast", _is_enabled, needs_a_gpu=True),
    _Feature("the hybrid engine", "hybrid_engine", _is_enabled),
    _Feature("training in 8 bits", "quantization", _is_enabled),
    _Feature("training in 8 bits", "hifloat8", _is_enabled),
    _Feature("weights quantized at start-up", "weight_quantization.quantized_initialization"),
    _Feature("dropping tokens", "data_efficiency.data_routing.random_ltd", _is_enabled),
    _Feature("the checkpoint writer's buffers", "checkpoint.writer", _is_present),
    _Feature("DataStates' buffers", "datastates_ckpt", lambda value: value is not False),
    # Only earlier versions of DeepSpeed have these.
    _Feature("Apex AMP", "amp", _is_enabled),
    _Feature("MiCS", f"{ZERO}.mics_shard_size", lambda size: isinstance(size, int | float) and size > 0),
    _Feature("compression", "compression_training", _is_enabled),
    _Feature("quantization in training", "quantize_training", _is_enabled),
    _Feature("eigenvalues", "eigenvalue", _is_enabled),
    _Feature("dropping layers", "progressive_layer_drop", _is_enabled),
    _Feature("CUDA graphs", "graph_harvesting"),
    _Feature("Nebula's buffers", "nebula", _is_enabled),
)


def describe_base(base: Config, hardware: Hardware) -> Modelled:
    """Names the settings whose memory the figures lack."""
    left_out = [f"{feature.name} ({feature.key}), off in dry runs" for feature in _switched_on(base, hardware)]
    if block_type(base) in _ONE_BIT_OPTIMIZERS:  # their error buffers appear only after the warm-up
        left_out.append(f"the buffers of {base['optimizer']['type']} (optimizer.type), which is Adam in dry runs")
    return Modelled(left_out=left_out)


def as_modelled(config: Config, hardware: Hardware) -> Config:
    """Gives the config without what `describe_base` names. Most of that would stop a dry run."""
    config = copy.deepcopy(config)
    for feature in _switched_on(config, hardware):
        section, name = locate_key(config, feature.key)
        del section[name]
    if block_type(config) in _ONE_BIT_OPTIMIZERS:
        parameters = get_key(config, "optimizer.params", {})
        kept = {name: parameters[name] for name in _ADAMS_PARAMETERS if name in parameters}
        config["optimizer"] = {"type": "Adam", "params": kept}
    return config


def _switched_on(config: Config, hardware: Hardware) -> list[_Feature]:
    stated = [feature for feature in _FEATURES if get_key(config, feature.key) is not None]
    switched_on = [feature for feature in stated if feature.is_on(get_key(config, feature.key))]
    return [feature for feature in switched_on if hardware.device != "cpu" or not feature.needs_a_gpu]
