"""The packages whose kernels a model's layers would run on a GPU."""

import torch

from autotune.spec.fast_kernels import PACKAGE_OF_KERNEL
from autotune.training.compat.kernel_slots import slots_of

# Layers that choose a kernel in a way of their own, by their class.
_OTHER_KERNELS = {"RwkvSelfAttention": "of RWKV", "xLSTMLayer": "of xLSTM"}


def fast_kernels_of(model: torch.nn.Module) -> list[str]:
    """Names the packages that the model's linear attention or Mamba layers use where they are installed.

    A kernel that dry runs have no stand-in for is named itself, in the place of its package.
    """
    kernels = {slot.kernel for layer in model.modules() for slot in slots_of(layer)}
    classes = {type(layer).__name__ for layer in model.modules()}
    kernels |= {kernel for name, kernel in _OTHER_KERNELS.items() if name in classes}
    return sorted({PACKAGE_OF_KERNEL.get(kernel, kernel) for kernel in kernels})
