"""A patch of DeepSpeed's Muon."""

import importlib
import inspect

from autotune.training.compat.patching import replace

_MODULES = ("deepspeed.runtime.zero.muon.original_muon", "deepspeed.runtime.zero.muon.muon_optimizer")


def leave_muon_uncompiled() -> None:
    """Keeps torch from compiling Muon's update, which on a CPU takes longer than a whole trial."""
    for module in map(importlib.import_module, _MODULES):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if hasattr(function, "_torchdynamo_orig_callable"):  # which torch.compile leaves on what it wraps
                replace(module, name, inspect.unwrap(function))
