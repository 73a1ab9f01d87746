"""bitsandbytes' layers of 4 and 8 bits, placed by transformers and given random weights."""

from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.training.models.quantized import loading

_INSTALL = "Install it where the model trains: pip install -U bitsandbytes"


def quantize(model: Any, settings: Config, dtype: torch.dtype, is_checkpoint: bool) -> None:
    """Quantizes a model that `without_matrices` built. `is_checkpoint` says that it was saved with these settings."""
    from transformers import BitsAndBytesConfig
    from transformers.quantizers import AutoHfQuantizer

    bnb = _import_bitsandbytes()
    quantizer = AutoHfQuantizer.from_config(BitsAndBytesConfig.from_dict(settings), pre_quantized=is_checkpoint)
    loading.replace_layers(model, quantizer)
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            layer.weight = _in_4_bits(bnb, layer, dtype)
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            layer.weight = _in_8_bits(bnb, layer, dtype)
    loading.fill_the_rest(model, dtype)
    loading.finish(model, quantizer)


def _import_bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise BadInput(f"its weights of 4 or 8 bits need bitsandbytes. {_INSTALL}") from None
    if not hasattr(torch.ops.bitsandbytes, "quantize_4bit"):  # its kernels would read a dry run's missing data
        raise BadInput(f"its weights need a later bitsandbytes than {bitsandbytes.__version__}. {_INSTALL}")
    return bitsandbytes


def _in_4_bits(bnb: Any, layer: Any, dtype: torch.dtype) -> Any:
    blank = layer.weight
    matrix = loading.random_matrix((layer.out_features, layer.in_features), dtype)
    options = {"blocksize": blank.blocksize, "quant_type": blank.quant_type, "quant_storage": blank.quant_storage}
    # bitsandbytes keeps the table of the second quantization for good, so it must not be made without values.
    packed, layer.quant_state = bnb.functional.quantize_4bit(
        matrix, compress_statistics=blank.compress_statistics and not matrix.is_meta, **options
    )
    return bnb.nn.Params4bit(
        packed,
        quant_state=layer.quant_state,
        compress_statistics=blank.compress_statistics,
        module=layer,
        bnb_quantized=True,
        **options,
    )


def _in_8_bits(bnb: Any, layer: Any, dtype: torch.dtype) -> Any:
    shape = (layer.out_features, layer.in_features)
    if layer.state.has_fp16_weights:  # then the layer quantizes its weight in every forward pass
        return bnb.nn.Int8Params(loading.random_matrix(shape, dtype), requires_grad=False, has_fp16_weights=True)
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(loading.random_matrix(shape, torch.float16))
    return bnb.nn.Int8Params(codes, requires_grad=False, has_fp16_weights=False, CB=codes, SCB=scales)
