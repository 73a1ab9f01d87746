"""Stands in for the kernels of linear attention and Mamba layers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from autotune.dryrun import conv_kernels, delta_rule_kernels, mamba2_kernels, mamba_kernels
from autotune.dryrun.device import DryDevice
from autotune.dryrun.slow_loops import SlowLoop
from autotune.spec.fast_kernels import PACKAGE_OF_KERNEL
from autotune.training.compat.kernel_slots import Slot, slots_of
from autotune.training.compat.patching import replace, wrap

# Each takes the dry run's tally, and then the arguments of the kernel that it is named for.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "chunk_gated_delta_rule": delta_rule_kernels.chunk_gated_delta_rule,
    "chunk_kda": delta_rule_kernels.chunk_kda,
    "causal_conv1d_fn": conv_kernels.causal_conv1d_fn,
    "selective_scan_fn": mamba_kernels.selective_scan_fn,
    "mamba_inner_fn": mamba_kernels.mamba_inner_fn,
    "mamba_chunk_scan_combined": mamba2_kernels.mamba_chunk_scan_combined,
    "mamba_split_conv1d_scan_combined": mamba2_kernels.mamba_split_conv1d_scan_combined,
}
_GATED_NORM = "FusedRMSNormGated"  # a class, which only an earlier transformers takes from its package
_FALL_BACK_ON_A_LOOP = ("chunk_gated_delta_rule", "chunk_kda", "selective_scan_fn")


def replace_fast_kernels(packages: list[str], device: DryDevice) -> None:
    """Makes those layers run as they would with these packages. It imports nothing that a script may import.

    It holds for the models that are built from now on, until it is called again.
    """
    kernels = _Kernels(packages, device)

    def post_init(original: Any, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        original(*args, **kwargs)  # with any earlier call's choice, which this one then overrides
        for layer in model.modules():
            kernels.put_into(layer)

    wrap("transformers.modeling_utils", "PreTrainedModel.post_init", post_init)


class _Kernels:
    """Chooses what runs for each kernel in one dry run."""

    def __init__(self, packages: list[str], device: DryDevice) -> None:
        self._packages = packages
        self._tally = device.tally
        self._loops: dict[Any, SlowLoop] = {}  # by the torch function

    def put_into(self, layer: Any) -> None:
        """Has a layer call the chosen kernels, if it has a use for any."""
        slots = slots_of(layer)
        for slot in slots:
            if slot.kernel == _GATED_NORM:
                self._choose_norm(layer.norm, slot)
                continue
            function = self._function_for(slot)
            replace(slot.module, slot.name, function)
            if slot.name in vars(layer):  # an earlier transformers chooses as it builds the layer
                replace(layer, slot.name, function)
        if slots and hasattr(layer, "cuda_kernels_forward"):
            self._choose_path(layer, slots)

    def _is_fast(self, slot: Slot) -> bool:
        return PACKAGE_OF_KERNEL.get(slot.kernel) in self._packages

    def _function_for(self, slot: Slot) -> Any:
        if self._is_fast(slot):
            stand_in = functools.partial(_STAND_INS[slot.kernel], self._tally)
            return functools.partial(_unless_dilated, stand_in, slot.fallback)
        request = self._tally.request
        takes_shortcuts = request.shortcuts and request.trial.device == "cuda"
        if takes_shortcuts and slot.fallback and slot.kernel in _FALL_BACK_ON_A_LOOP:
            return self._loops.setdefault(slot.fallback, SlowLoop(slot.fallback, self._tally))
        return slot.fallback

    def _choose_norm(self, norm: Any, slot: Slot) -> None:
        def fused(hidden: torch.Tensor, gate: torch.Tensor) -> Any:
            return conv_kernels.GatedNorm.apply(self._tally, hidden, gate, norm.weight)

        vars(norm).pop("forward", None)
        if self._is_fast(slot):
            replace(norm, "forward", fused)

    def _choose_path(self, layer: Any, slots: list[Slot]) -> None:
        """An earlier transformers has a method for the fast path, which needs all packages and a device named cuda."""
        vars(layer).pop("forward", None)
        if all(map(self._is_fast, slots)):
            replace(layer, "forward", functools.partial(_fast_path, layer))


def _unless_dilated(stand_in: Callable[..., Any], fallback: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers keeps a dilated convolution from causal-conv1d, which has none."""
    function = stand_in if kwargs.get("dilation", 1) == 1 else fallback
    return function(*args, **kwargs)


def _fast_path(layer: Any, *args: Any, **kwargs: Any) -> Any:
    is_generating = any(type(value).__name__.endswith("Cache") for value in (*args, *kwargs.values()))
    if is_generating:  # the kernels for one token have no stand-ins
        return type(layer).forward(layer, *args, **kwargs)
    if not args:  # the two methods may have different names for it
        args = (kwargs.pop("hidden_states"),)
    known = inspect.signature(layer.cuda_kernels_forward).parameters
    return layer.cuda_kernels_forward(*args, **{name: value for name, value in kwargs.items() if name in known})
