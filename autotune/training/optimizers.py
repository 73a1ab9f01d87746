"""The optimizers that a client passes to DeepSpeed."""

import contextlib
import importlib
import io
from typing import Any

import torch
import torch.distributed as dist

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.optimizer_config import TRAINER_LEARNING_RATE
from autotune.spec.optimizers import CLIENT_CLASSES, QUERY_KEY_NAMES, why_not_installed
from autotune.training.layers import size_of

# The optimizer knob's value for each class. AdamW's class serves several, so `optimizer_name` looks closer.
_NAMES_BY_CLASS = {client_class.name: name for name, client_class in CLIENT_CLASSES.items()} | {
    "Lion": "lion",
    "FusedLion": "lion",
    "DeepSpeedCPULion": "lion",
    "MuonWithAuxAdam": "muon",
}


def client_optimizer(name: str, parameters: list[Any], options: Config, model: Any = None) -> torch.optim.Optimizer:
    """Builds an optimizer over parameters, or groups of them. Adam-mini needs the `model` too, for their names."""
    # These classes have different defaults, which must not change what is learned.
    options = {"lr": TRAINER_LEARNING_RATE, "weight_decay": 0.0} | options
    if name == "adam_mini":
        return _adam_mini(model, parameters, options)
    arguments = CLIENT_CLASSES[name].arguments | options
    return optimizer_class(name)(parameters, **arguments)


def optimizer_class(name: str) -> Any:
    """Imports the class for a value of the optimizer knob, or says which package it needs."""
    module, class_name, _ = CLIENT_CLASSES[name]
    try:
        return getattr(importlib.import_module(module), class_name)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:  # it is installed, and broken
            raise
        raise BadInput(f"optimizer: {why_not_installed([name], {})}.") from None


def _adam_mini(model: torch.nn.Module, parameters: list[Any], options: Config) -> torch.optim.Optimizer:
    groups = parameters if isinstance(parameters[0], dict) else [{"params": parameters}]
    group_of = {id(parameter): group for group in groups for parameter in group["params"]}
    named = [(name, parameter) for name, parameter in model.named_parameters() if id(parameter) in group_of]
    with contextlib.redirect_stdout(io.StringIO()):  # it prints a line for every parameter
        optimizer = optimizer_class("adam_mini")(named, **(_head_layout(model) | options))
    for group in optimizer.param_groups:  # it makes one for each parameter
        given = group_of[id(group["params"][0])]
        group.update({key: given[key] for key in ("lr", "weight_decay", "eps") if key in given})
        if "betas" in given:
            group["beta1"], group["beta2"] = given["betas"]
    # It sums a sharded block over as many ranks as this node has GPUs, which is wrong on CPU ranks and across nodes.
    optimizer.world_size = dist.get_world_size() if dist.is_initialized() else 1
    return optimizer


def _head_layout(model: torch.nn.Module) -> Config:
    config: Any = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    width = getattr(config, "hidden_size", None)
    heads = getattr(config, "num_attention_heads", None)
    if width and heads:
        return {"dim": width, "n_heads": heads}
    return {"dim": 1, "n_heads": 1}  # each element of a query or a key is then a head, as in AdamW


def query_key_sizes(model: torch.nn.Module) -> list[int]:
    """Gives the distinct sizes of the trainable matrices that Adam-mini splits by head."""
    sizes = set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and any(part in name for part in QUERY_KEY_NAMES):
            sizes.add(size_of(parameter))
    return sorted(sizes)


def optimizer_name(optimizer: Any) -> str:
    """Gives the optimizer knob's value for an optimizer, or the name of its class if it has none."""
    class_name = type(optimizer).__name__
    if class_name not in ("Adam", "AdamW"):
        return _NAMES_BY_CLASS.get(class_name, class_name)
    # The Trainer gets its 8-bit AdamW from the general class of bitsandbytes.
    bitsandbytes_args = getattr(optimizer, "args", None)
    if getattr(bitsandbytes_args, "optim_bits", None) == 8:
        return "adamw_8bit"
    return "adamw_torch_fused" if optimizer.defaults.get("fused") else "adamw_torch"
