"""Patches that let a device measure and limit a rank's memory."""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from autotune.training.compat.patching import replace


def keep_peaks_from_being_reset() -> None:
    """Switches off torch's reset of the peaks. DeepSpeed calls it whenever it logs them, and so may a script."""
    modules = [torch.cuda, torch.cuda.memory]
    if hasattr(torch.accelerator, "memory"):  # the same functions, for any kind of device
        modules += [torch.accelerator, torch.accelerator.memory]
    for module in modules:
        replace(module, "reset_peak_memory_stats", lambda *_, **__: None)


def report_available_memory(available_bytes: Callable[[], int]) -> None:
    """Changes what DeepSpeed takes to be free, by which it chooses whether to flatten parameters on the GPU."""
    replace(get_accelerator(), "available_memory", lambda device_index=None: available_bytes())


def watch_compiled_allocations(watch: Callable[[torch.Tensor], None]) -> None:
    """Shows `watch` each CPU tensor that compiled code allocates, which it does out of the dispatcher's sight."""

    def allocate(*args: Any) -> torch.Tensor:
        tensor: torch.Tensor = original(*args)
        watch(tensor)
        return tensor

    original = replace(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)
