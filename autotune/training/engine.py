"""Starts a DeepSpeed engine with a candidate's knobs. Trials and `result.initialize` both come through here."""

import copy
from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator

from autotune.spec.data import Candidate, Config, get_key
from autotune.spec.deepspeed_keys import MESH_KEY
from autotune.spec.errors import BadInput
from autotune.spec.optimizer_config import CLIENT_OPTIMIZER, ops_needed
from autotune.spec.parallel import SEQUENCE_PARALLEL
from autotune.training.compat import ops
from autotune.training.compat.muon import leave_muon_uncompiled
from autotune.training.layers import hugging_face_part
from autotune.training.live import OPTIMIZER
from autotune.training.optimizers import client_optimizer
from autotune.training.patches.registry import patches_for


def start_engine(
    model: torch.nn.Module,
    ds_config: Config,
    knobs: Candidate,
    parameters: Iterable[Any] | None = None,
    optimizer_options: Config | None = None,
) -> DeepSpeedEngine:
    """Applies the candidate to the model, and starts its engine. `parameters` may be an optimizer's groups."""
    ops.skip_shared_memory_op()
    for builder in ops_needed(ds_config, knobs):
        ops.load_op(builder)

    pretrained = hugging_face_part(model)
    if pretrained:
        pretrained.config.use_cache = False
    for patch in patches_for(knobs):
        patch.apply(model, knobs)

    if parameters is None:
        parameters = (parameter for parameter in model.parameters() if parameter.requires_grad)
    parameters = list(parameters)
    config = copy.deepcopy(ds_config)
    if knobs.get(SEQUENCE_PARALLEL, 1) != 1:
        config.pop(MESH_KEY, None)
    optimizer = _prepare_optimizer(model, parameters, config, knobs, optimizer_options or {})
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, model_parameters=parameters, config=config)
    for patch in patches_for(knobs):
        patch.apply_to_engine(engine, knobs)
    return engine


def _prepare_optimizer(
    model: torch.nn.Module, parameters: list[Any], config: Config, knobs: Candidate, options: Config
) -> torch.optim.Optimizer | None:
    """Gives the optimizer to pass to DeepSpeed. If the config has one, it gets the options and None is given."""
    if knobs.get(OPTIMIZER) == "muon" and get_accelerator().device_name() == "cpu":
        leave_muon_uncompiled()
    block = config.get("optimizer")
    if block:
        block["params"] = (block.get("params") or {}) | options
        return None
    if OPTIMIZER not in knobs:
        raise BadInput("This config was tuned with a script's own optimizer. Pass that to deepspeed.initialize.")
    options = get_key(config, f"{CLIENT_OPTIMIZER}.params", {}) | options
    return client_optimizer(str(knobs[OPTIMIZER]), parameters, options, model)
