"""Starts a DeepSpeed engine with a candidate's knobs. Trials and `result.initialize` both come through here."""

import copy
from typing import Any

import deepspeed
from deepspeed.accelerator import get_accelerator

from autotune.spec.data import Candidate, Config, get_key
from autotune.spec.errors import BadInput
from autotune.spec.optimizer_block import CLIENT_OPTIMIZER, ops_needed
from autotune.training import ops
from autotune.training.model_knobs import configure_model
from autotune.training.optimizers import client_optimizer, leave_muon_uncompiled


def start_engine(
    model: Any, ds_config: Config, knobs: Candidate, parameters: Any = None, optimizer_options: Config | None = None
) -> Any:
    ops.skip_shared_memory_op()
    for builder in ops_needed(ds_config, knobs):
        ops.load_op(builder)
    configure_model(model, knobs)
    parameters = [p for p in model.parameters() if p.requires_grad] if parameters is None else list(parameters)
    config, optimizer = copy.deepcopy(ds_config), None
    if config.get("optimizer"):
        config["optimizer"]["params"] = (config["optimizer"].get("params") or {}) | (optimizer_options or {})
    elif "optimizer" in knobs:
        options = get_key(config, f"{CLIENT_OPTIMIZER}.params", {}) | (optimizer_options or {})
        optimizer = client_optimizer(str(knobs["optimizer"]), parameters, options, model)
    else:
        raise BadInput("This config was tuned with a script's own optimizer. Pass that to deepspeed.initialize.")
    if knobs.get("optimizer") == "muon" and get_accelerator().device_name() == "cpu":
        leave_muon_uncompiled()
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
