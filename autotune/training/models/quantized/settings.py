"""Reads how a model is to be quantized, from its config and its job."""

from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.task import Quantize

BITSANDBYTES = "bitsandbytes"


def stated_quantization(config: Any) -> Any:
    """Gives a config's `quantization_config`, as a dict or as transformers' object, or None."""
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def as_settings(quantization: Any) -> Config:
    """Gives a `quantization_config` as a dict, whose `quant_method` is a plain word."""
    if not isinstance(quantization, dict) and not hasattr(quantization, "to_dict"):
        raise BadInput('quantization_config: must be an object, such as {"quant_method": "gptq", "bits": 4}.')
    settings = dict(quantization if isinstance(quantization, dict) else quantization.to_dict())
    method = settings.get("quant_method") or "unnamed"
    if bits_of_bitsandbytes(settings):  # older checkpoints do not name the method
        method = BITSANDBYTES
    return settings | {"quant_method": str(getattr(method, "value", method)).lower()}


def bits_of_bitsandbytes(settings: Config) -> Quantize | None:
    """Tells which of bitsandbytes' formats the settings ask for, if any."""
    if settings.get("load_in_4bit"):
        return "4bit"
    return "8bit" if settings.get("load_in_8bit") else None


def check_agreement(quantize: Quantize, settings: Config) -> None:
    """Refuses to quantize a model that is already quantized in another way."""
    stated = bits_of_bitsandbytes(settings) or settings["quant_method"]
    if stated != quantize:
        raise BadInput(
            f"its quantization_config says that it is already quantized ({stated}), so it cannot be made {quantize}. "
            "Leave out --quantize, or name the model that it was made from."
        )


def default_settings(quantize: Quantize, dtype: torch.dtype) -> Config:
    """Gives what `--quantize` stands for, which is what LLaMA-Factory's `quantization_bit` does."""
    if quantize == "8bit":
        return {"quant_method": BITSANDBYTES, "load_in_8bit": True}
    return {
        "quant_method": BITSANDBYTES,
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": dtype,
    }
