"""Stand-ins for the chunked delta rules of flash-linear-attention 0.6, whose Triton kernels the dry device cannot see.

Each allocates and saves what its original does, and counts its kernels' traffic and matrix products. Queries, keys and
values are [batch, length, heads, size]. `w` and `u` are the keys and values after the delta rule within a chunk.
"""

import math
from typing import Any

import torch

from autotune.dryrun.tally import Tally

Tensor = torch.Tensor
_CHUNK = 64  # tokens


def chunk_gated_delta_rule(
    tally: Tally, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> Any:
    """Is the rule of Gated DeltaNet, with one gate for each head. It gives the output and the last state."""
    output = _GatedDeltaRule.apply(tally, q, k, v, g, beta, options.get("use_qk_l2norm_in_kernel", False))
    return output, _Sizes(k, v).last_state() if options.get("output_final_state") else None


def chunk_kda(tally: Tally, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """Is the rule of Kimi Delta Attention, with one gate for each channel of a key."""
    output = _KimiDeltaRule.apply(tally, q, k, v, g, beta, options.get("use_qk_l2norm_in_kernel", False))
    return output, _Sizes(k, v).last_state() if options.get("output_final_state") else None


class _Sizes:
    """Makes the buffers of one call, and counts its products. Each value head has a state of its own."""

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self._like = key
        self._batch, self._length, self._heads, self.value = value.shape
        self.key = key.shape[-1]

    def by_token(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._like.new_empty((self._batch, self._length, self._heads, width), dtype=dtype)

    def states(self) -> Tensor:
        chunks = math.ceil(self._length / _CHUNK)
        return self._like.new_empty((self._batch, chunks, self._heads, self.key, self.value))

    def last_state(self) -> Tensor:
        return self._like.new_zeros((self._batch, self._heads, self.key, self.value), dtype=torch.float32)

    def flops(self, of_keys: int = 0, of_values: int = 0, with_state: int = 0) -> int:
        """Counts so many products within a chunk, of its keys and of its values, and so many with the state."""
        of_a_token = _CHUNK * (of_keys * self.key + of_values * self.value) + with_state * self.key * self.value
        return 2 * self._batch * self._length * self._heads * of_a_token


class _GatedDeltaRule(torch.autograd.Function):
    """Keeps its inputs and each chunk's triangular inverse. The backward pass makes the states again."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, *inputs: Any) -> Tensor:
        *tensors, normalises = inputs
        q, k, v, g, beta = tensors = [tensor.contiguous() for tensor in tensors]
        sizes = _Sizes(k, v)
        q, q_scales = _normalised(tally, q, normalises)
        k, k_scales = _normalised(tally, k, normalises)
        decay = _summed_gate(tally, g)
        inverse = sizes.by_token(_CHUNK)
        tally.kernel(k, decay, beta, inverse, flops=sizes.flops(of_keys=1))
        _w, _u, states, new_values = _recurrence(tally, sizes, k, v, inverse)
        output = torch.empty_like(v)
        tally.kernel(q, k, new_values, states, output, flops=sizes.flops(1, 1, with_state=1))
        ctx.save_for_backward(q, q_scales, k, k_scales, v, decay, beta, inverse)
        ctx.tally = tally
        return output

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        q, q_scales, k, k_scales, v, decay, beta, inverse = ctx.saved_tensors
        tally, sizes = ctx.tally, _Sizes(k, v)
        by_output = by_output.contiguous()
        w, u, states, new_values = _recurrence(tally, sizes, k, v, inverse)
        by_states, by_new_values = _recurrence_backward(tally, sizes, q, k, w, by_output)
        by_q, by_k, by_v = sizes.by_token(sizes.key), sizes.by_token(sizes.key), torch.empty_like(v)
        by_beta, by_decay = torch.empty_like(beta), torch.empty_like(decay)
        read = (q, k, v, new_values, inverse, states, by_output, by_states, by_new_values)
        tally.kernel(*read, by_q, by_k, by_v, flops=sizes.flops(6, 3, with_state=3))
        by_q, by_k = _for_key_heads(by_q, q), _for_key_heads(by_k, k)
        by_g = _summed_gate(tally, by_decay)
        del w, u, states, new_values, by_states, by_new_values, read
        by_q = _through_the_norm(tally, by_q, q, q_scales)
        by_k = _through_the_norm(tally, by_k, k, k_scales)
        return None, by_q, by_k, by_v, by_g, by_beta, None


class _KimiDeltaRule(torch.autograd.Function):
    """Also keeps the gates and each chunk's attention. It follows the unfused path, which large batches take."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, *inputs: Any) -> Tensor:
        *tensors, normalises = inputs
        q, k, v, g, beta = tensors = [tensor.contiguous() for tensor in tensors]
        sizes = _Sizes(k, v)
        q, q_scales = _normalised(tally, q, normalises)
        k, k_scales = _normalised(tally, k, normalises)
        decay = _summed_gate(tally, g)
        attention, inverse, gated_k = sizes.by_token(_CHUNK), sizes.by_token(_CHUNK), sizes.by_token(sizes.key)
        tally.kernel(q, k, decay, beta, attention, inverse, gated_k, flops=sizes.flops(of_keys=2))
        _w, _u, states, new_values = _recurrence(tally, sizes, gated_k, v, inverse)
        output = torch.empty_like(v)
        tally.kernel(q, decay, attention, new_values, states, output, flops=sizes.flops(0, 1, with_state=1))
        ctx.save_for_backward(q, q_scales, k, k_scales, v, g, decay, beta, attention, inverse)
        ctx.tally = tally
        return output

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        q, q_scales, k, k_scales, v, _, decay, beta, attention, inverse = ctx.saved_tensors
        tally, sizes = ctx.tally, _Sizes(k, v)
        by_output = by_output.contiguous()
        gated_q, gated_k = sizes.by_token(sizes.key), sizes.by_token(sizes.key)
        tally.kernel(q, k, decay, gated_q, gated_k)
        w, _u, states, new_values = _recurrence(tally, sizes, gated_k, v, inverse)
        by_attention = torch.empty_like(attention, dtype=torch.float32)
        by_states, by_new_values = _recurrence_backward(tally, sizes, gated_q, gated_k, w, by_output)
        sums = [sizes.by_token(sizes.key, torch.float32) for _ in (q, k)]
        by_v, by_decay = torch.empty_like(v), torch.empty_like(decay)
        by_beta, by_inverse = torch.empty_like(beta), torch.empty_like(by_attention)
        read = (q, k, v, new_values, decay, inverse, states, by_output, by_states, by_new_values)
        tally.kernel(*read, *sums, by_v, by_decay, by_inverse, flops=sizes.flops(2, 3, with_state=3))
        by_q, by_k = sizes.by_token(sizes.key), sizes.by_token(sizes.key)
        tally.kernel(q, k, decay, by_attention, by_inverse, *sums, by_q, by_k, by_decay, flops=sizes.flops(of_keys=4))
        del sums
        by_q = _through_the_norm(tally, _for_key_heads(by_q, q), q, q_scales)
        by_k = _through_the_norm(tally, _for_key_heads(by_k, k), k, k_scales)
        return None, by_q, by_k, by_v, _summed_gate(tally, by_decay), by_beta, None


def _recurrence(tally: Tally, sizes: _Sizes, k: Tensor, v: Tensor, inverse: Tensor) -> tuple[Tensor, ...]:
    """Gives `w`, `u`, the state at the start of each chunk, and the values less what that state recalls."""
    w, u = sizes.by_token(sizes.key), torch.empty_like(v)
    tally.kernel(k, v, inverse, w, u, flops=sizes.flops(1, 1))
    states, new_values = sizes.states(), torch.empty_like(v)
    tally.kernel(k, w, u, states, new_values, flops=sizes.flops(with_state=2))
    return w, u, states, new_values


def _recurrence_backward(
    tally: Tally, sizes: _Sizes, q: Tensor, k: Tensor, w: Tensor, by_output: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the gradients of the states and of the new values."""
    within_chunks = torch.empty_like(by_output)
    tally.kernel(q, k, by_output, within_chunks, flops=sizes.flops(1, 1))
    by_states, by_new_values = sizes.states(), torch.empty_like(by_output)
    tally.kernel(q, k, w, by_output, within_chunks, by_states, by_new_values, flops=sizes.flops(with_state=3))
    return by_states, by_new_values


def _normalised(tally: Tally, vectors: Tensor, normalises: bool) -> tuple[Tensor, Tensor | None]:
    if not normalises:
        return vectors, None
    unit, scales = torch.empty_like(vectors), vectors.new_empty(vectors.shape[:-1], dtype=torch.float32)
    tally.kernel(vectors, unit, scales)
    return unit, scales


def _through_the_norm(tally: Tally, by_unit: Tensor, unit: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return by_unit
    by_vectors = torch.empty_like(unit)
    tally.kernel(by_unit, unit, scales, by_vectors)
    return by_vectors


def _summed_gate(tally: Tally, gate: Tensor) -> Tensor:
    summed = torch.empty_like(gate, dtype=torch.float32)
    tally.kernel(gate, summed)
    return summed


def _for_key_heads(gradient: Tensor, like: Tensor) -> Tensor:
    """Sums a gradient over the value heads that share a key head."""
    return gradient if gradient.shape == like.shape else gradient.unflatten(2, (like.shape[2], -1)).sum(3)
