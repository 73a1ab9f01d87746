"""Makes torch and DeepSpeed treat the dry device as they treat a GPU."""

import contextlib
from collections.abc import Callable

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from autotune.dryrun import streams
from autotune.dryrun.backend import NAME
from autotune.dryrun.ledger import Ledger
from autotune.dryrun.recorder import Recorder
from autotune.spec.gpu import AMPERE, HOPPER
from autotune.spec.trace import COMPUTE_STREAM, Event
from autotune.spec.units import KIB, MIB
from autotune.training.compat.patching import replace

aten = torch.ops.aten
# Stage 3 calls this thousands of times in the second micro step, to learn what it may release, and keeps the result.
_ONLY_WHILE_WARMING_UP = "get_all_parameters"
_MAX_FLASH_HEAD_SIZE = 256  # torch's flash kernel takes no larger one
# torch's defaults for the size of a cuBLAS workspace.
_CUBLAS_WORKSPACE = 2 * 4096 * KIB + 8 * 16 * KIB
_CUBLAS_WORKSPACE_FROM_HOPPER = 32 * MIB
_CUBLAS_THREADS = 2  # the forward pass and the backward pass run on one each, and each has a workspace


def imitate_cuda(ledger: Ledger, recorder: Recorder, capability: float, available_bytes: int) -> None:
    """Sends DeepSpeed and attention down the paths that they take on a GPU, for the rest of the process's life."""

    def record_stream(tensor: torch.Tensor, stream: streams.Stream) -> None:
        recorder.skip(operations=1)  # which on a GPU goes through torch's dispatcher
        ledger.note_use(tensor, stream.number)

    # DeepSpeed's modules hold on to the instance, so its class is changed.
    replace(get_accelerator(), "__class__", _accelerator_class(ledger, recorder, available_bytes))
    replace(torch.Tensor, "record_stream", record_stream)
    # Stage 3 formats its arguments, with any adapter that is not sharded yet, and torch prints outside the dry run.
    replace(torch._tensor_str, "_str", lambda tensor, **_: f"tensor(size={tuple(tensor.shape)})")
    replace(torch.nn.functional, "scaled_dot_product_attention", _attention_for(capability))


def cublas_workspaces(capability: float) -> int:
    """Gives the bytes that torch takes from its allocator for cuBLAS."""
    size = _CUBLAS_WORKSPACE_FROM_HOPPER if capability >= HOPPER else _CUBLAS_WORKSPACE
    return _CUBLAS_THREADS * size


def _accelerator_class(ledger: Ledger, recorder: Recorder, available_bytes: int) -> type:
    by_number = {COMPUTE_STREAM: streams.Stream(recorder, COMPUTE_STREAM)}

    class DryAccelerator(CPU_Accelerator):
        """Tells DeepSpeed that the dry device has streams, fp16 and pinned memory."""

        supports_nvtx_domain = False

        def Stream(self, *_: object, **__: object) -> streams.Stream:
            number = recorder.new_stream()
            by_number[number] = streams.Stream(recorder, number)
            return by_number[number]

        def Event(self, *_: object, **__: object) -> streams.Event:
            return streams.Event(recorder)

        def synchronize(self, device_index: int | None = None) -> None:
            recorder.record(Event.SYNCHRONIZE)

        def empty_cache(self) -> None:
            recorder.record(Event.EMPTY_CACHE)

        def range_push(self, name: str, *_: object, **__: object) -> None:
            """DeepSpeed marks its functions for profilers, which gives a count of its Python."""
            if name != _ONLY_WHILE_WARMING_UP:
                recorder.calls += 1

        def is_synchronized_device(self) -> bool:
            return False

        def use_host_timers(self) -> bool:
            return True

        def device_name(self, device_index: int | None = None) -> str:
            return NAME if device_index is None else self.current_device_name()

        def current_device_name(self) -> str:
            return f"{NAME}:0"

        def on_accelerator(self, tensor: torch.Tensor) -> bool:
            return tensor.device.type == NAME

        def stream(self, stream: streams.Stream | None) -> contextlib.AbstractContextManager[None]:
            return stream or contextlib.nullcontext()

        def current_stream(self, device_index: int | None = None) -> streams.Stream:
            return by_number[recorder.stream]

        def default_stream(self, device_index: int | None = None) -> streams.Stream:
            return by_number[COMPUTE_STREAM]

        def available_memory(self, device_index: int | None = None) -> int:
            return max(0, available_bytes - ledger.device_bytes)

        def is_fp16_supported(self) -> bool:
            return True

        def pin_memory(
            self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True, **_: object
        ) -> torch.Tensor:
            shape = tensor.shape if match_shape else (tensor.numel(),)
            pinned = tensor.clone() if make_copy else tensor.new_empty(shape)
            ledger.pin(pinned)
            ledger.pad_to_a_power_of_two(pinned)
            return pinned

    return DryAccelerator


def _attention_for(capability: float) -> Callable[..., torch.Tensor]:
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
        head_size_suits_flash = query.shape[-1] == value.shape[-1] <= _MAX_FLASH_HEAD_SIZE
        is_16_bit = query.element_size() == 2
        if attn_mask is None and is_16_bit and head_size_suits_flash and capability >= AMPERE:
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        has_grouped_queries = query.shape[1] != key.shape[1]
        if has_grouped_queries:  # the memory-efficient kernel does not take them
            return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if attn_mask is not None:
            if attn_mask.dtype == torch.bool:  # torch turns it into a bias
                attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        keeps_log_sum_exp = True  # for the backward pass
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, attn_mask, keeps_log_sum_exp, dropout_p, is_causal, scale=scale
        )[0]

    return attention
