"""Builds a model with random weights, for probes, trials and dry runs alike."""

from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.task import Modelled, Task
from autotune.spec.workload import Lora
from autotune.training.models import quantization
from autotune.training.models.freezing import freeze
from autotune.training.models.quantized import bnb, fp8, gptq, loading
from autotune.training.models.quantized.settings import (
    BITSANDBYTES,
    as_settings,
    check_agreement,
    default_settings,
    stated_quantization,
)
from autotune.training.workloads.lora import with_adapters


def new_model(
    model_class: Any, config: Any, task: Task | None = None, has_adapters: bool = True, **options: Any
) -> Any:
    """Gives the model as `from_pretrained` would, but for its weights' values. `options` are `_from_config`'s.

    `has_adapters` says whether it will train with LoRA. If not, a checkpoint that can be dequantized is.
    """
    stated = stated_quantization(config)
    if task is None or not (task.quantize or stated):
        return model_class._from_config(config, **options)
    dtype = _dtype_of(config, options)
    if stated:
        settings = as_settings(stated)
    else:
        assert task.quantize
        settings = default_settings(task.quantize, dtype)
    if task.quantize:
        check_agreement(task.quantize, settings)

    account = _why_plain(settings, has_adapters)
    if account:
        with loading.without_zero_init():
            model = model_class._from_config(config, **options)
    else:
        with loading.loading_device():
            model = loading.without_matrices(model_class, config, **options)
            _quantize(model, settings, dtype, is_checkpoint=isinstance(stated, dict))
        account = quantization.describe_layers(settings, is_default=not stated)
    quantization.remember(model, account, follows_precision=not stated)
    return model


def for_training(model: Any, task: Task | None, lora: Lora | None) -> Any:
    """Gives the model with its adapters, and with the parts frozen that do not train."""
    if not lora and getattr(model, "is_quantized", False):
        raise BadInput("model: its weights are quantized, so only adapters on them can train. Give --lora-rank.")
    model = with_adapters(model, lora)
    if task:
        freeze(model, task.freeze)
    return model


def _dtype_of(config: Any, options: Config) -> torch.dtype:
    """A probe names no precision. Its quantized layers are then shaped as in 16 bits."""
    given = options.get("dtype") or options.get("torch_dtype")
    if not given and torch.get_default_device().type == "meta":
        return torch.bfloat16
    stated = config.to_dict()
    dtype = given or stated.get("dtype") or stated.get("torch_dtype") or torch.get_default_dtype()
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _why_plain(settings: Config, has_adapters: bool) -> Modelled | None:
    """Gives the account of a checkpoint that trains with plain weights, or None if they stay quantized."""
    method = settings["quant_method"]
    if method in (BITSANDBYTES, "gptq", "awq"):
        return None
    if method == "fp8" and has_adapters and not settings.get("dequantize") and fp8.libraries_can_train():
        is_probe = torch.get_default_device().type == "meta"  # which does not know the GPU
        if is_probe or fp8.device_has_kernels():
            return None
    return quantization.describe_plain(settings)


def _quantize(model: Any, settings: Config, dtype: torch.dtype, is_checkpoint: bool) -> None:
    if settings["quant_method"] == BITSANDBYTES:
        bnb.quantize(model, settings, dtype, is_checkpoint)
    elif settings["quant_method"] == "fp8":
        fp8.quantize(model, settings, dtype)
    else:
        gptq.quantize(model, settings, dtype)
