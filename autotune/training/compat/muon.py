"""A patch of DeepSpeed's Muon."""

import importlib
import inspect

from autotune.training.compat.patching import replace

# The functions that DeepSpeed has torch compile, by their modules in `deepspeed.runtime.zero.muon`.
_COMPILED_IN_MUON = {
    "original_muon": ("muon_update", "zeropower_via_newtonschulz5", "zeropower_via_gram_newtonschulz"),
    "muon_optimizer": ("muon_update",),
}


def leave_muon_uncompiled() -> None:
    """Keeps torch from compiling Muon's update, which on a CPU takes longer than a whole trial."""
    for module_name, functions in _COMPILED_IN_MUON.items():
        module = importlib.import_module(f"deepspeed.runtime.zero.muon.{module_name}")
        for name in functions:
            replace(module, name, inspect.unwrap(getattr(module, name)))
