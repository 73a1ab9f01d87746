"""The arithmetic, the memory traffic and the hidden workspace of one operation."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# These read only as much of their largest input as they return, or only write it.
_SKIPS_FIRST_INPUT = {aten.embedding, aten.index_select, aten.index, aten.gather, aten.nll_loss_forward}
_SKIPS_FIRST_INPUT |= {aten.nll_loss_backward, aten.copy_, aten.zero_, aten.fill_, aten.zeros_like, aten.ones_like}
# Each attention kernel's position of `is_causal`, and how many matrix products it makes.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention: (4, 2),
    aten._scaled_dot_product_flash_attention_for_cpu: (4, 2),
    aten._scaled_dot_product_efficient_attention: (6, 2),
    aten._scaled_dot_product_flash_attention_backward: (11, 5),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (7, 5),
    aten._scaled_dot_product_efficient_attention_backward: (11, 5),
}
_CUDA_ATTENTION_BACKWARD = (
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
)


def run_on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op is aten._grouped_mm.default:  # its meta kernel takes only what the newest GPUs' own kernel takes
        left, right, offsets = args[:3]
        groups = [offsets.numel()] if left.dim() == right.dim() == 2 else []
        return left.new_empty((*groups, left.shape[-2], right.shape[-1]))
    return op(*args, **kwargs)


def flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Of matrix products only: all else is bound by memory traffic."""
    packet = op.overloadpacket
    if packet in _ATTENTION:
        causal_at, products = _ATTENTION[packet]
        query, key = args[1:3] if products == 5 else args[:2]
        is_causal = args[causal_at] if len(args) > causal_at else False
        return int(products * query.numel() * key.shape[-2] * (1 if is_causal else 2))
    if op is aten._grouped_mm.default:
        return int(2 * args[0].numel() * args[1].shape[-1])
    return int(flop_registry[packet](*args, **kwargs, out_val=result)) if packet in flop_registry else 0


def bytes_moved(op: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    if op.overloadpacket in UNINITIALISED:
        return 0
    read = inputs[1:] if op.overloadpacket in _SKIPS_FIRST_INPUT else inputs
    return sum(map(distinct_bytes, read + outputs))


def distinct_bytes(tensor: torch.Tensor) -> int:
    return tensor.element_size() * math.prod(
        n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
    )


def cuda_workspace(op: Any, args: Any) -> int:
    """What the CUDA kernel allocates and frees again."""
    if op in _CUDA_ATTENTION_BACKWARD:
        query, key = args[1:3]
        # The query's gradient is summed in fp32. Under grouped queries, keys and values get one per head first.
        groups = query.shape[1] // key.shape[1]
        return int(4 * query.numel() + (2 * groups * key.numel() * key.element_size() if groups > 1 else 0))
    return 0
