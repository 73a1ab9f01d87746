"""Lets a script on a machine without a GPU take the dry device for one."""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import wrapt
from torch.overrides import TorchFunctionMode

from autotune.dryrun.device import DryDevice
from autotune.spec.data import Config
from autotune.spec.facts import Hardware
from autotune.spec.gpu import AMPERE
from autotune.training.compat.patching import package_that_called, replace, switch_off, wrap
from autotune.training.workloads.script.frameworks import Args, Original

# These would call into CUDA if they were told of a GPU, so they get the truth.
_LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers", "peft", "bitsandbytes", "triton", "diffusers")
_DO_NOTHING = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")
_GIVE_ZERO = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_MEMORY_OF_ANY_GPU = 80 << 30  # for a script that prints it
_TILE_PASSES = 2  # TRL's kernels read a tile of logits, and write it or its sums


class _ToTheDryDevice(TorchFunctionMode):
    """Sends to the dry device whatever is meant for a GPU."""

    def __init__(self, device: Callable[[], DryDevice]) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0].to(self._device().name)
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.to or function is torch._C._nn._parse_to:
            args = tuple(self._device().name if _is_a_gpu(argument) else argument for argument in args)
        if _is_a_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": self._device().name}
        return function(*args, **kwargs)


def _is_a_gpu(place: object) -> bool:
    return type(place) is int or (isinstance(place, str | torch.device) and str(place).startswith("cuda"))


def pretend_gpu(hardware: Hardware, gpus: int, device: Callable[[], DryDevice]) -> None:
    """Answers the script's questions about its GPU, for the rest of the process's life."""
    capability = hardware.capability or AMPERE
    major, minor = divmod(round(10 * capability), 10)
    properties = SimpleNamespace(name=hardware.name, major=major, minor=minor, total_memory=_MEMORY_OF_ANY_GPU)
    answers: Config = dict.fromkeys(_DO_NOTHING) | dict.fromkeys(_GIVE_ZERO, 0)
    answers |= {
        "is_available": True,
        "device_count": gpus,
        "is_bf16_supported": capability >= AMPERE,
        "get_device_capability": (major, minor),
        "get_device_name": hardware.name,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_OF_ANY_GPU, _MEMORY_OF_ANY_GPU),
    }
    for name, answer in answers.items():
        _tell_the_script("torch.cuda", name, answer)
    for name in (*_DO_NOTHING, *_GIVE_ZERO):  # to torch, the dry device is an accelerator, but one without an allocator
        if hasattr(torch.accelerator, name):
            switch_off("torch.accelerator", name, answers[name])
    utilities = "transformers.utils.import_utils"
    _tell_the_script(utilities, "is_torch_cuda_available", True)
    _tell_the_script(utilities, "is_torch_bf16_gpu_available", capability >= AMPERE)
    _tell_the_script(utilities, "is_flash_attn_2_available", hardware.has_flash_attention)

    def autocast(init: Original, _: object, args: Args, kwargs: Config) -> None:
        kind, *others = args or [kwargs.pop("device_type")]
        init(device().mode.device.type if kind == "cuda" else kind, *others, **kwargs)

    def place_state(init: Original, state: Any, args: Args, kwargs: Config) -> None:
        init(*args, **kwargs)
        state.device = device().mode.device
        state.distributed_type = type(state.distributed_type).DEEPSPEED  # by which TRL decides where to load a model

    wrap("torch.amp.autocast_mode", "autocast.__init__", autocast)
    wrap("accelerate.state", "PartialState.__init__", place_state)
    for module in ("transformers.modeling_flash_attention_utils", "transformers.integrations.flash_attention"):
        wrap(module, "_flash_attention_forward", _flash_attention)
    wrapt.register_post_import_hook(_accept_flash_attention, "transformers.modeling_utils")
    wrapt.register_post_import_hook(lambda module: _fuse_tiles(module, device), "trl.kernels.chunked_logprob")
    _ToTheDryDevice(device).__enter__()


def _tell_the_script(module: str, name: str, answer: object) -> None:
    def tell(ask: Original, _: object, args: Args, kwargs: Config) -> Any:
        return ask(*args, **kwargs) if package_that_called(sys._getframe(1)) in _LIBRARIES else answer

    wrap(module, name, tell)


def _accept_flash_attention(modeling_utils: ModuleType) -> None:
    """transformers looks for the package as it builds a model, in a method that differs by version."""

    def accept(check: Original, model: Any, args: Args, kwargs: Config) -> Any:
        wanted = args[0] if args else kwargs.get("attn_implementation")
        return wanted if "flash" in str(wanted) else check(*args, **kwargs)

    def enable(check: Original, model_class: Any, args: Args, kwargs: Config) -> Any:
        args[0]._attn_implementation = "flash_attention_2"
        return args[0]

    if hasattr(modeling_utils.PreTrainedModel, "_check_and_adjust_attn_implementation"):
        wrap(modeling_utils.__name__, "PreTrainedModel._check_and_adjust_attn_implementation", accept)
    else:
        wrap(modeling_utils.__name__, "PreTrainedModel._check_and_enable_flash_attn_2", enable)


def _flash_attention(attend: Original, _: object, args: Args, kwargs: Config) -> torch.Tensor:
    """Runs torch's own flash kernel, which keeps the same tensors as that of the flash-attn package."""
    positions = kwargs.get("position_ids")
    is_one_row = positions is not None and positions.dim() == 2 and len(args[0]) == 1
    sequences = int(kwargs["position_ids"].eq(0).sum()) if is_one_row else 1
    states = args[:3]
    if sequences > 1 and args[0].shape[1] % sequences == 0:  # each attends to itself alone
        states = tuple(each[0].unflatten(0, (sequences, -1)) for each in states)
    query, key, value = (each.transpose(1, 2) for each in states)
    is_causal = bool(kwargs.get("is_causal"))
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal)[0]
    return output.transpose(1, 2).reshape(*args[0].shape[:3], -1)


def _fuse_tiles(module: ModuleType, device: Callable[[], DryDevice]) -> None:
    """On a GPU, TRL's loss works on each tile of logits in place. On any other device it would make copies."""

    def kernel(tile: torch.Tensor, *_: object, **__: object) -> None:
        device().tally.traffic(_TILE_PASSES * tile.nbytes, tile.device)

    for name in ("_forward_tile", "_backward_tile"):
        if hasattr(module, name):
            replace(module, name, kernel)
