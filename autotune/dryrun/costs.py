"""The arithmetic, the memory traffic and the hidden workspace of one operation."""

import math
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_SKIPS_FIRST_INPUT = {
    # These read only as much of it as they return.
    aten.embedding,
    aten.index_select,
    aten.index,
    aten.gather,
    aten.nll_loss_forward,
    aten.nll_loss_backward,
    # These only write it, or only look at its shape.
    aten.copy_,
    aten.zero_,
    aten.fill_,
    aten.zeros_like,
    aten.ones_like,
}


class _AttentionKernel(NamedTuple):
    """Says where a fused attention kernel takes its arguments, and how many matrix products it makes."""

    query_at: int  # the key follows it
    is_causal_at: int
    products: int  # the backward pass makes the scores again, and then four gradients


_ATTENTION = {
    aten._scaled_dot_product_flash_attention: _AttentionKernel(0, is_causal_at=4, products=2),
    aten._scaled_dot_product_flash_attention_for_cpu: _AttentionKernel(0, is_causal_at=4, products=2),
    aten._scaled_dot_product_efficient_attention: _AttentionKernel(0, is_causal_at=6, products=2),
    aten._scaled_dot_product_flash_attention_backward: _AttentionKernel(1, is_causal_at=11, products=5),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _AttentionKernel(1, is_causal_at=7, products=5),
    aten._scaled_dot_product_efficient_attention_backward: _AttentionKernel(1, is_causal_at=11, products=5),
}
_CUDA_ATTENTION_BACKWARD = (
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
)


def run_on_meta(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operation on `meta` tensors, which gives the shapes of its results."""
    if op.overloadpacket is aten._ctc_loss:
        return _ctc_results(*args[:2])
    if op.overloadpacket is aten._ctc_loss_backward:
        return torch.empty_like(args[1])
    if not _is_grouped_mm(op):
        return op(*args, **kwargs)
    # Its meta kernel takes only what the newest GPUs' own kernel takes.
    left, right, offsets = args[:3]
    shape = (left.shape[-2], right.shape[-1])
    if left.dim() == right.dim() == 2:
        return left.new_empty((offsets.numel(), *shape))
    return left.new_empty(shape)


def _ctc_results(log_probs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the losses and the table of alignments, as if all transcripts were of one length."""
    frames, rows = log_probs.shape[:2]
    return log_probs.new_empty(rows), log_probs.new_empty(rows, frames, 2 * math.ceil(targets.numel() / rows) + 1)


def flops(op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Counts the FLOPs of a matrix product. Any other operation is bound by memory traffic, and counts as 0."""
    packet = aten.addmm if op.overloadpacket is aten.addmm_ else op.overloadpacket  # torch counts only the first
    if packet in _ATTENTION:
        return _attention_flops(_ATTENTION[packet], args)
    if _is_grouped_mm(op):
        return int(2 * args[0].numel() * args[1].shape[-1])
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    return 0


def _is_grouped_mm(op: OpOverload) -> bool:
    return op.name() == "aten::_grouped_mm"  # by name, because an older torch lacks it


def attention_key(op: OpOverload, args: Any) -> torch.Tensor | None:
    """Gives the key among the arguments of a fused attention kernel, or None for any other operation."""
    kernel = _ATTENTION.get(op.overloadpacket)
    return args[kernel.query_at + 1] if kernel else None


def _attention_flops(kernel: _AttentionKernel, args: Any) -> int:
    query = args[kernel.query_at]
    key = args[kernel.query_at + 1]
    unmasked = int(2 * kernel.products * query.numel() * key.shape[-2])
    is_causal = len(args) > kernel.is_causal_at and args[kernel.is_causal_at]
    return unmasked // 2 if is_causal else unmasked


def bytes_moved(op: OpOverload, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    """Counts the bytes that an operation reads and writes."""
    if op.overloadpacket in UNINITIALISED:
        return 0
    read = inputs[1:] if op.overloadpacket in _SKIPS_FIRST_INPUT else inputs
    return sum(_distinct_bytes(tensor) for tensor in read + outputs)


def _distinct_bytes(tensor: torch.Tensor) -> int:
    """Leaves out broadcast dimensions, which have a stride of 0."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return tensor.element_size() * math.prod(sizes)


def cuda_workspace(op: OpOverload, args: Any) -> int:
    """Gives the bytes that the CUDA kernel allocates and frees again."""
    if op not in _CUDA_ATTENTION_BACKWARD:
        return 0
    query, key = args[1:3]
    size = query.numel() * torch.float32.itemsize  # the query's gradient is summed in fp32
    groups = query.shape[1] // key.shape[1]
    if groups > 1:  # under grouped queries, keys and values first get a gradient for each of the query's heads
        size += 2 * groups * key.numel() * key.element_size()
    return int(size)
