"""transformers' layers for fine-grained FP8 checkpoints, with random weights."""

import importlib
from typing import Any

import torch

from autotune.spec.data import Config
from autotune.training.models.quantized import loading
from autotune.training.models.quantized.counting import is_packed, is_scale, quantized_modules

LAYERS = "transformers.integrations.finegrained_fp8"


def libraries_can_train() -> bool:
    """Earlier transformers has no backward pass for these layers, and earlier DeepSpeed casts away their format."""
    try:
        has_backward = hasattr(importlib.import_module(LAYERS), "FP8LinearFunction")
    except ImportError:  # earlier versions import Triton there
        return False
    return has_backward and hasattr(importlib.import_module("deepspeed.runtime.engine"), "CASTABLE_DTYPES")


def device_has_kernels() -> bool:
    """Asks transformers whether it keeps FP8 on this machine. A dry run answers for its own GPU instead."""
    quantizer = _quantizer({"quant_method": "fp8"})
    quantizer.validate_environment(device_map={})
    return not quantizer.quantization_config.dequantize


def quantize(model: Any, settings: Config, dtype: torch.dtype) -> None:
    """Quantizes a model that `without_matrices` built."""
    quantizer = _quantizer(settings)
    loading.replace_layers(model, quantizer)
    for module in quantized_modules(model):
        module.compute_dtype = dtype  # or PEFT would give its adapters eight bits
        for name, blank in list(module.named_parameters(recurse=False)):
            if is_scale(name):
                values = torch.ones(blank.shape).to(blank.dtype)
            elif is_packed(blank):
                values = loading.random_matrix(tuple(blank.shape), dtype).to(blank.dtype)
            else:
                continue
            setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
    loading.fill_the_rest(model, dtype)
    loading.finish(model, quantizer)


def _quantizer(settings: Config) -> Any:
    from transformers.quantizers import AutoHfQuantizer

    return AutoHfQuantizer.from_config(settings, pre_quantized=True)
