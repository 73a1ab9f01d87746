"""Stands in for the CUDA kernels of quantized layers.

On the `cpu` profile nothing is needed: each kernel is one operation of torch's, and the meter too sees only its result.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import wrapt

from autotune.dryrun.device import DryDevice
from autotune.dryrun.tally import Tally
from autotune.spec.gpu import FP8_CAPABILITY
from autotune.training.compat.patching import replace
from autotune.training.models.quantized import fp8

Tensor = torch.Tensor
_NESTED_BLOCK = 256  # scales that share one scale, under double quantization


def replace_quantized_kernels(device: DryDevice) -> None:
    """Makes quantized layers allocate what they would on this device. It imports nothing that a script may import."""
    if device.name == "cpu":
        replace(fp8, "device_has_kernels", lambda: False)
        return
    replace(fp8, "device_has_kernels", lambda: device.request.capability >= FP8_CAPABILITY)
    wrapt.register_post_import_hook(_replace_bitsandbytes, "bitsandbytes")
    wrapt.register_post_import_hook(functools.partial(_replace_fp8, device.tally), fp8.LAYERS)


def _replace_bitsandbytes(bnb: Any) -> None:
    """Its other operations allocate only their results, which their own meta kernels tell."""
    operations = torch.ops.bitsandbytes
    if hasattr(operations, "gemm_4bit"):  # earlier versions dequantize and multiply in Python
        replace(operations.gemm_4bit, "default", _gemm_4bit)
    if hasattr(operations, "int8_mixed_scaled_mm"):
        replace(bnb.functional, "int8_vectorwise_quant", _int8_rows)
        replace(operations.int8_scaled_mm, "default", _int8_product)
        replace(operations, "int8_mixed_scaled_mm", _int8_product_with_outliers)


def _gemm_4bit(
    rows: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    """Takes bitsandbytes' path for a training batch. Its fused kernel, which makes no matrix, is for few tokens."""
    operations = torch.ops.bitsandbytes
    if absmax_8bit is not None:
        centred = operations.dequantize_blockwise(absmax_8bit, scales, absmax_code, _NESTED_BLOCK, torch.float32)
        scales = centred + absmax_offset
    matrix = operations.dequantize_4bit(packed, scales, block, kind, shape, rows.dtype)
    return torch.nn.functional.linear(rows, matrix, bias)


def _int8_rows(rows: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """Quantizes each row, and looks for outliers. It finds none, because they depend on the data."""
    codes, scales, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(rows)
    if not threshold:
        return codes, scales, None
    bool((rows.abs() >= threshold).any())  # for which the host waits
    return codes, scales, rows.new_empty(0, dtype=torch.int64)


def _int8_product(
    rows: Tensor, matrix: Tensor, *_: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """The sums are made in int32, and then scaled into fp16 whatever the precision."""
    sums = (rows @ matrix.T).to(torch.int32)
    product = sums.to(torch.float16)
    if bias is not None and bias.dtype != torch.float16:
        product.add_(bias)
    return product.to(dtype or torch.float16)


def _int8_product_with_outliers(plain: Tensor, rows: Tensor, matrix: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, bias = rest
    return _int8_product(rows, matrix, bias=bias, dtype=plain.dtype), plain.new_empty(0)


def _replace_fp8(tally: Tally, layers: Any) -> None:
    """transformers would fetch these kernels from the Hub. Its backward passes are plain torch."""
    if not hasattr(layers, "FP8LinearFunction"):  # then no model keeps its FP8
        return

    def multiply(rows: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Counts a product with `weight`, or with one of its matrices for each group of rows, in 16 bits."""
        tally.traffic(weight.nbytes, weight.device)
        matrix = rows.new_empty(()).expand(*weight.shape[:-2], rows.shape[-1], weight.shape[-2])
        return rows @ matrix if offsets is None else torch._grouped_mm(rows, matrix, offsets)

    def forward(rows: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        _quantized_rows = rows.to(torch.float8_e4m3fn)
        return multiply(rows, weight, offsets)

    def grouped_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The original reads the routing, to dequantize as many experts at once as its budget allows."""
        weight, _, offsets = context.saved_tensors
        expert_bytes = weight[0].numel() * gradient.element_size()
        for experts in weight.split(max(1, layers.FP8GroupedMatmulFunction.dequant_budget_bytes // expert_bytes)):
            _dequantized = None  # each is freed before the next is made
            _dequantized = experts.to(gradient.dtype)
        return multiply(gradient, weight.mT, offsets), None, None, None, None, None

    replace(layers, "fp8_linear", lambda rows, weight, *_: forward(rows, weight))
    replace(layers, "fp8_grouped_matmul", lambda rows, weight, scales, offsets, *_: forward(rows, weight, offsets))
    replace(layers.FP8GroupedMatmulFunction, "backward", staticmethod(grouped_backward))
