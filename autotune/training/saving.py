"""Collects a model's weights as a save does, and writes nothing."""

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.checkpoint.utils import clone_tensors_for_torch_save

from autotune.spec.estimate import Saver
from autotune.training.compat.trainer_saving import trainer_gathers_adapters_alone
from autotune.training.layers import is_a
from autotune.training.portable.whole_weights import has_split_weights, whole_state_dict, whole_weights


def has_whole_weights(engine: DeepSpeedEngine) -> bool:
    """Tells whether every rank has the whole model, so that a save need not gather it."""
    return engine.zero_optimization_stage() < 3 and not has_split_weights(engine)


def leaves_out_frozen_weights(engine: DeepSpeedEngine, saver: Saver) -> bool:
    """Tells whether the save asks DeepSpeed for the adapters alone, as only the Trainer does by itself."""
    return saver == "trainer" and is_a(engine.module, "PeftModel")


def weights_to_save(engine: DeepSpeedEngine, saver: Saver) -> dict[str, torch.Tensor] | None:
    """Gives this rank's state dict of the model, or None if the config has stage 3 gather none. All ranks must call.

    It follows the Trainer's `save_model`, Accelerate's `get_state_dict` and DeepSpeed's `save_16bit_model`.
    """
    if has_split_weights(engine):
        return whole_state_dict(engine)
    if has_whole_weights(engine):
        weights = engine.module.state_dict()
        # Accelerate makes this copy on the host in every rank, though only the first writes it.
        return weights if saver == "deepspeed" else clone_tensors_for_torch_save(weights)
    adapters_alone = leaves_out_frozen_weights(engine, saver) and trainer_gathers_adapters_alone()
    if not adapters_alone and not engine.zero_gather_16bit_weights_on_model_save():
        return None
    return engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=adapters_alone) or {}


def gather_for_saving(engine: DeepSpeedEngine) -> None:
    """Gathers sharded or split weights a module at a time, as is done to save them.

    Whole weights are not copied. That depends on the user's loop, and could fill the host for a save that never comes.
    """
    if has_whole_weights(engine):
        return
    if not has_split_weights(engine) and not engine.zero_gather_16bit_weights_on_model_save():
        return
    if engine.device.type != "cpu":
        weights_to_save(engine, "trainer")
    else:
        _gather_without_copies(engine)


def _gather_without_copies(engine: DeepSpeedEngine) -> None:
    """On CPU ranks the copies would count against the device's limit, which on a GPU they do not."""
    if has_split_weights(engine):
        for _ in whole_weights(engine):
            pass
        return
    engine.optimizer.checkpoint_event_prologue()
    for module in engine.module.modules():
        with deepspeed.zero.GatheredParameters(list(module.parameters(recurse=False))):
            pass
    engine.optimizer.checkpoint_event_epilogue()
