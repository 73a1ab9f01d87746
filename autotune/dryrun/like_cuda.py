"""Makes torch and DeepSpeed treat the dry device as they treat a GPU."""

import contextlib
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from autotune.dryrun.backend import NAME
from autotune.dryrun.ledger import Ledger
from autotune.spec.units import KIB, MIB

aten = torch.ops.aten
_MOST_FLASH_HEAD_SIZE = 256


class _Stream:
    """A stream or an event. They order work in time, and a dry run has none."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _done(self, *_: object) -> bool:
        return True

    wait_stream = wait_event = record = wait = synchronize = query = _done


def imitate_cuda(ledger: Ledger, capability: float, available_bytes: int) -> None:
    stream = _Stream()

    def pin(tensor: torch.Tensor) -> torch.Tensor:
        # torch's allocator of pinned memory rounds up to a power of two.
        if (entry := ledger.find(tensor)) and entry.size:
            padding = (1 << (entry.size - 1).bit_length()) - entry.size
            entry.size += ledger.hold(padding, False, "other").size
        return tensor

    class Accelerator(CPU_Accelerator):
        Stream = Event = _Stream

        def is_synchronized_device(self) -> bool:
            return False

        def use_host_timers(self) -> bool:
            return True

        def device_name(self, device_index: int | None = None) -> str:
            return NAME if device_index is None else self.current_device_name()

        def current_device_name(self) -> str:
            return f"{NAME}:0"

        def on_accelerator(self, tensor: torch.Tensor) -> bool:
            return bool(tensor.device.type == NAME)

        def stream(self, stream: object) -> contextlib.nullcontext[None]:
            return contextlib.nullcontext()

        def current_stream(self, device_index: int | None = None) -> _Stream:
            return stream

        default_stream = current_stream

        def available_memory(self, device_index: int | None = None) -> int:
            return max(0, available_bytes - ledger.device_bytes)

        def is_fp16_supported(self) -> bool:
            return True

        def pin_memory(self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True) -> torch.Tensor:
            return pin(
                tensor.clone() if make_copy else tensor.new_empty(tensor.shape if match_shape else tensor.numel())
            )

    get_accelerator().__class__ = Accelerator  # DeepSpeed's modules hold on to the instance
    torch.Tensor.record_stream = stream.record
    # Stage 3 formats its arguments, with any adapter that is not sharded yet, and torch prints outside the dry run.
    torch._tensor_str._str = lambda tensor, **_: f"tensor(size={tuple(tensor.shape)})"
    torch.nn.functional.scaled_dot_product_attention = _attention_for(capability)


def cublas_workspaces(capability: float) -> int:
    """torch takes one from its allocator for the thread of the forward pass, and one for that of the backward pass."""
    return 2 * (32 * MIB if capability >= 9 else 2 * 4096 * KIB + 8 * 16 * KIB)


def _attention_for(capability: float) -> Any:
    unfused = torch.nn.functional.scaled_dot_product_attention

    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """Chooses among the kernels in torch's order: flash, memory-efficient, unfused."""
        same_heads = query.shape[-1] == value.shape[-1] <= _MOST_FLASH_HEAD_SIZE
        if attn_mask is None and query.element_size() == 2 and same_heads and capability >= 8:
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if query.shape[1] != key.shape[1]:
            return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if attn_mask is not None:
            if attn_mask.dtype == torch.bool:
                attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
        )[0]

    return attention
