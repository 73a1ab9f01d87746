"""The parts of DeepSpeed that differ among the versions that we run on."""

import importlib.util
from pathlib import Path

import deepspeed
import hjson
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero import partitioned_param_coordinator

from autotune.spec.data import Config


def has_muon() -> bool:
    """Tells whether DeepSpeed has the Muon optimizer."""
    return importlib.util.find_spec("deepspeed.runtime.zero.muon") is not None


def can_recompute_frozen_parameters() -> bool:
    """Tells whether stage 3 keeps a frozen parameter gathered while a non-reentrant checkpoint needs it."""
    return hasattr(partitioned_param_coordinator, "update_recompute_parameters")


def load_config(path: str) -> Config:
    """Reads a config's file as `deepspeed.initialize` would."""
    if hasattr(deepspeed, "load_ds_config"):
        return dict(deepspeed.load_ds_config(path))
    return dict(hjson.loads(Path(path).read_text(), object_pairs_hook=dict))


def counts_micro_steps(engine: DeepSpeedEngine) -> bool:
    """Tells whether the engine accumulates by itself. Only later versions can be told to update in every step."""
    # Not on the engine, which passes an unknown attribute on to its model.
    return not hasattr(DeepSpeedEngine, "managed_gradient_accumulation") or engine.managed_gradient_accumulation()
