"""Says what format a model's weights have, for the first lines of an answer."""

from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.task import Modelled
from autotune.training.layers import hugging_face_part, size_of
from autotune.training.models.quantized.counting import is_packed, is_scale, quantized_modules
from autotune.training.models.quantized.loading import is_fused_experts
from autotune.training.models.quantized.settings import (
    BITSANDBYTES,
    as_settings,
    bits_of_bitsandbytes,
    stated_quantization,
)

_DEQUANTIZED = {"fp8": "FP8", "mxfp4": "MXFP4", "compressed-tensors": "compressed-tensors"}
_WHOLE_AT_FIRST = (
    "transformers loads a model with a quantization_config whole on every rank, so under zero_stage=3 it must fit "
    "on one device until DeepSpeed shards it."
)
_KEPT_WHOLE = "An 8-bit layer keeps its whole weight beside its shard, so zero_stage=3 makes these weights larger."


def remember(model: Any, account: Modelled, follows_precision: bool) -> None:
    """Leaves on a model that we built what its layers cannot tell."""
    model.autotune_weights = account
    model.autotune_storage_follows_precision = follows_precision


def describe_weights(model: torch.nn.Module) -> Modelled:
    """Names the format of a quantized model's weights."""
    pretrained = hugging_face_part(model)
    if not pretrained:
        return Modelled(weights="quantized") if any(quantized_modules(model)) else Modelled()
    account = getattr(pretrained, "autotune_weights", None)
    if not getattr(pretrained, "is_quantized", False):
        return account or Modelled()
    settings = as_settings(stated_quantization(pretrained.config) or {})
    account = account or Modelled(weights=_name_of(settings))  # a script's model runs the method's own kernels
    return account + _describe_fused_experts(model, settings["quant_method"])


def describe_layers(settings: Config, is_default: bool) -> Modelled:
    """Gives the account of the quantized layers that we build. `is_default` says that `--quantize` set them."""
    method, name = settings["quant_method"], _name_of(settings)
    if method == "fp8":
        return Modelled(weights=name, keeps_fp8=True, notes=[_WHOLE_AT_FIRST])
    if method != BITSANDBYTES:
        has_other_sizes = any(not rule.startswith("-:") for rule in settings.get("dynamic") or {})
        return Modelled(
            weights=name,
            assumed=[f"a stand-in for the {method.upper()} kernel, which dequantizes and multiplies"],
            left_out=["the bits and groups of quantization_config.dynamic"] if has_other_sizes else [],
            notes=[f"{method.upper()} weights are buffers, which zero_stage=3 neither shards nor offloads."],
        )
    if bits_of_bitsandbytes(settings) == "8bit":
        return Modelled(weights=name, notes=[_KEPT_WHOLE, "Dry runs count no outliers in 8-bit layers."])
    assumed = ["4-bit weights stored and computed in the job's precision"] if is_default else []
    return Modelled(weights=name, assumed=assumed, notes=[_WHOLE_AT_FIRST])


def describe_plain(settings: Config) -> Modelled:
    """Gives the account of a quantized checkpoint that is built with plain weights."""
    method = settings["quant_method"]
    if method not in _DEQUANTIZED:
        why = ", which transformers cannot train" if method == "fbgemm_fp8" else ""
        return Modelled(left_out=[f"the {method} quantization{why} (its weights are counted unquantized)"])
    name = _DEQUANTIZED[method]
    account = Modelled(weights=f"{name}, dequantized", dequantized_from=method, notes=[_WHOLE_AT_FIRST])
    schemes = [scheme for scheme in (settings.get("config_groups") or {}).values() if isinstance(scheme, dict)]
    if any(scheme.get("input_activations") for scheme in schemes):
        account += Modelled(left_out=["the quantization of activations that compressed-tensors simulates"])
    if not settings.get("dequantize"):
        account += Modelled(notes=[f"To train this {name} checkpoint so, load it with dequantize=True."])
    return account


def _name_of(settings: Config) -> str:
    method = settings["quant_method"]
    if method in ("gptq", "awq"):
        group = settings.get("group_size", 128)
        return f"{method.upper()} {settings.get('bits', 4)}-bit" + (f" in groups of {group}" if group != -1 else "")
    if method != BITSANDBYTES:
        return str(_DEQUANTIZED.get(method, method))
    if bits_of_bitsandbytes(settings) == "8bit":
        return "bitsandbytes 8-bit"
    name = f"bitsandbytes 4-bit {settings.get('bnb_4bit_quant_type', 'fp4').upper()}"
    return name + (" with double quantization" if settings.get("bnb_4bit_use_double_quant") else "")


def _describe_fused_experts(model: torch.nn.Module, method: str) -> Modelled:
    """transformers keeps a layer's experts in one tensor, and most methods quantize only linear layers."""
    plain = sum(
        size_of(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if is_fused_experts(module, parameter) and not is_packed(parameter) and not is_scale(name)
    )
    if not plain:
        return Modelled()
    if method == BITSANDBYTES:
        return Modelled(assumed=[f"unquantized experts ({plain:,} parameters), as bitsandbytes leaves fused ones"])
    return Modelled(left_out=[f"the quantization of the fused experts ({plain:,} parameters are counted unquantized)"])
