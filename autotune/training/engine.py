"""Starts a DeepSpeed engine with a candidate's knobs. Trials and `result.initialize` both come through here."""

import copy
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

from autotune.spec.base_config import TRAINER_LEARNING_RATE
from autotune.spec.data import Candidate, Config
from autotune.spec.ds_config import ops_needed
from autotune.spec.errors import BadInput
from autotune.training import ops


def start_engine(
    model: Any, ds_config: Config, knobs: Candidate, parameters: Any = None, optimizer_options: Config | None = None
) -> Any:
    ops.skip_shared_memory_op()
    for builder in ops_needed(ds_config, knobs):
        ops.load_op(builder)
    _configure_model(model, knobs)
    parameters = [p for p in model.parameters() if p.requires_grad] if parameters is None else list(parameters)
    config, optimizer = copy.deepcopy(ds_config), None
    if config.get("optimizer"):
        config["optimizer"]["params"] = (config["optimizer"].get("params") or {}) | (optimizer_options or {})
    else:
        optimizer = _client_optimizer(str(knobs["optimizer"]), parameters, optimizer_options or {})
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, model_parameters=parameters, config=config)
    if knobs["compile"]:
        engine.compile()
    return engine


def gather_for_saving(engine: Any) -> None:
    """Gathers stage 3's weights a module at a time, as DeepSpeed does when it saves them."""
    if engine.zero_optimization_stage() != 3 or not engine.zero_gather_16bit_weights_on_model_save():
        return
    on_the_host = []
    engine.optimizer.checkpoint_event_prologue()
    for module in engine.module.modules():
        with deepspeed.zero.GatheredParameters(parameters := list(module.parameters(recurse=False))):
            # On CPU ranks the copies would count against the device's limit, which on a GPU they do not.
            if engine.global_rank == 0 and engine.device.type != "cpu":
                on_the_host += [parameter.detach().cpu() for parameter in parameters]
    engine.optimizer.checkpoint_event_epilogue()


def _configure_model(model: Any, knobs: Candidate) -> None:
    model.config.use_cache = False
    if model.config._attn_implementation != knobs["attention"]:
        model.set_attn_implementation(knobs["attention"])
    if model.config._attn_implementation != knobs["attention"]:
        raise BadInput(f"model: cannot switch its attention. Load it with attn_implementation='{knobs['attention']}'.")
    if knobs["checkpointing"]:
        offload = bool(knobs.get("offload_activations"))
        model.activation_checkpointing_enable(every_n_layers=int(knobs["checkpointing"]), offload=offload)
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()


def _client_optimizer(name: str, parameters: list[Any], options: Config) -> torch.optim.Optimizer:
    # These classes have different defaults, which must not change what is learned.
    options = {"lr": TRAINER_LEARNING_RATE, "weight_decay": 0.0} | options
    if name == "adamw_cpu":
        return DeepSpeedCPUAdam(parameters, **options)
    if name == "adamw_fused":
        return FusedAdam(parameters, **options)
    return torch.optim.AdamW(parameters, fused=True if name == "adamw_torch_fused" else None, **options)
