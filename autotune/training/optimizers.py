"""The optimizers that a client passes to DeepSpeed."""

import contextlib
import importlib
import inspect
import io
from typing import Any

import torch
import torch.distributed as dist

from autotune.spec.base_config import TRAINER_LEARNING_RATE
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.optimizers import CLIENT_CLASSES, QUERY_KEY_NAMES, why_not_installed

_NAMES = {found.name: name for name, found in CLIENT_CLASSES.items()} | {
    "FusedLion": "lion",
    "DeepSpeedCPULion": "lion",
    "MuonWithAuxAdam": "muon",
}


def client_optimizer(name: str, parameters: list[Any], options: Config, model: Any = None) -> torch.optim.Optimizer:
    """`parameters` may be groups. Adam-mini needs the `model` too, for their names."""
    # These classes have different defaults, which must not change what is learned.
    options = {"lr": TRAINER_LEARNING_RATE, "weight_decay": 0.0} | options
    if name == "adam_mini":
        return _adam_mini(model, parameters, options)
    return optimizer_class(name)(parameters, **CLIENT_CLASSES[name].arguments | options)


def optimizer_class(name: str) -> Any:
    module, class_name, _ = CLIENT_CLASSES[name]
    try:
        return getattr(importlib.import_module(module), class_name)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise BadInput(f"optimizer: {why_not_installed([name], {})}.") from None


def _adam_mini(model: Any, parameters: list[Any], options: Config) -> torch.optim.Optimizer:
    groups = parameters if isinstance(parameters[0], dict) else [{"params": parameters}]
    group_of = {id(parameter): group for group in groups for parameter in group["params"]}
    named = [(name, parameter) for name, parameter in model.named_parameters() if id(parameter) in group_of]
    with contextlib.redirect_stdout(io.StringIO()):  # it prints a line for every parameter
        optimizer = optimizer_class("adam_mini")(named, **_head_layout(model) | options)
    for group in optimizer.param_groups:  # it makes one for each parameter
        given = group_of[id(group["params"][0])]
        group.update({key: given[key] for key in ("lr", "weight_decay", "eps") if key in given})
        if "betas" in given:
            group["beta1"], group["beta2"] = given["betas"]
    # It sums a sharded block over as many ranks as this node has GPUs, which is wrong on CPU ranks and across nodes.
    optimizer.world_size = dist.get_world_size() if dist.is_initialized() else 1
    return optimizer


def _head_layout(model: Any) -> Config:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    # Where the heads are not known, each element of a query or a key is one, as in AdamW.
    return {"dim": width, "n_heads": heads} if width and heads else {"dim": 1, "n_heads": 1}


def query_key_sizes(model: Any) -> list[int]:
    """Of the trainable matrices that Adam-mini splits by head."""
    named = model.named_parameters()
    matrices = [p for name, p in named if p.requires_grad and any(part in name for part in QUERY_KEY_NAMES)]
    return sorted({getattr(matrix, "ds_numel", matrix.numel()) for matrix in matrices})


def leave_muon_uncompiled() -> None:
    """DeepSpeed has torch compile Muon's update, which on a CPU takes longer than a whole trial."""
    for name in ("original_muon", "muon_optimizer"):
        members = vars(importlib.import_module(f"deepspeed.runtime.zero.muon.{name}"))
        compiled = [key for key in members if key == "muon_update" or key.startswith("zeropower_via_")]
        members.update({key: inspect.unwrap(members[key]) for key in compiled})


def optimizer_name(optimizer: Any) -> str:
    name = type(optimizer).__name__
    if name in ("Adam", "AdamW"):
        # The Trainer gets its 8-bit AdamW from the general class of bitsandbytes.
        if getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8:
            return "adamw_8bit"
        return "adamw_torch_fused" if optimizer.defaults.get("fused") else "adamw_torch"
    return "lion" if name == "Lion" else _NAMES.get(name, name)
