"""Stand-ins for the chunked scan of Mamba-2, as mamba-ssm 2.3 has it.

Each allocates and saves what its original does, and counts its kernels' work. The arguments have that package's names:
`x` is the input and `z` the gate, both [batch, length, heads, size], `dt` is the step, and `B` and `C`, which are
[batch, length, groups, state], write and read the state.
"""

import math
from typing import Any

import torch

from autotune.dryrun.conv_kernels import MULTIPROCESSORS, convolution_gradients, convolved, gradient_of, norm_gradient
from autotune.dryrun.tally import Tally

Tensor = torch.Tensor
_ALIGNMENT = 8  # elements; the convolution copies an input whose rows are not a multiple of this apart


def mamba_chunk_scan_combined(
    tally: Tally, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, **options: Any
) -> Any:
    """Scans a sequence in chunks."""
    optional = [options.get(name) for name in ("z", "D", "dt_bias")]
    output = _ChunkScan.apply(tally, chunk_size, x, dt, B, C, *optional, A)
    if not options.get("return_final_states"):
        return output
    return output, x.new_empty((len(x), *x.shape[2:], B.shape[-1]), dtype=torch.float32)


def mamba_split_conv1d_scan_combined(
    tally: Tally,
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    **options: Any,
) -> Any:
    """Does all of a Mamba-2 layer after its first projection."""
    sizes = (options["chunk_size"], len(A), options["headdim"], options.get("ngroups", 1))
    weights = [options.get(name) for name in ("rmsnorm_weight", "outproj_weight", "outproj_bias", "D")]
    output = _WholeLayer.apply(tally, sizes, zxbcdt, conv_weight, conv_bias, *weights, dt_bias, A)
    return (output, None) if options.get("return_final_states") else output  # no layer reads them while it trains


class _Scan:
    """The kernels of one scan."""

    def __init__(self, tally: Tally, chunk: int, x: Tensor, B: Tensor, C: Tensor) -> None:
        self._tally, self._chunk = tally, chunk
        self._x, self._b, self._c = x, B, C
        self._batch, self._length, self._heads, self._size = x.shape
        self._groups, self._state = B.shape[2:]
        self._chunks = math.ceil(self._length / chunk)
        # The FLOPs of one product of each kind.
        self._with_state = 2 * x.numel() * self._state
        self._within_chunks = 2 * x.numel() * chunk
        self._of_scores = 2 * B.numel() * chunk

    def forward(self, z: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the output, the output before the gate, and the summed decays."""
        _steps, decays = self._by_head(), self._by_head()
        states = self._passed_states(self._c.dtype)
        scores = self._scores()
        output = self._x.new_empty(self._x.shape)
        ungated = output if z is None else torch.empty_like(output)
        gated = None if z is None else output
        causal_half = self._within_chunks // 2
        self._tally.kernel(self._x, scores, self._c, states, z, ungated, gated, flops=self._with_state + causal_half)
        return output, ungated, decays

    def backward(self, by_output: Tensor, by_x: Tensor | None = None) -> Tensor:
        """Gives the gradient of `x`, which it writes into `by_x` if there is one. The others are the caller's."""
        x, kernel = self._x, self._tally.kernel
        _steps, _decays = self._by_head(), self._by_head()
        scores = self._scores()
        in_fp32 = [self._passed_states(torch.float32), self._states(torch.float32)]
        kernel(by_output, self._c, in_fp32[1], flops=self._with_state)
        by_states = self._states(x.dtype)
        states = in_fp32[0] if x.dtype == torch.float32 else self._states(x.dtype)
        kernel(*in_fp32, states, by_states)
        del in_fp32

        by_x = torch.empty_like(x) if by_x is None else by_x
        kernel(x, self._b, scores, by_output, by_states, by_x, flops=self._with_state + self._within_chunks // 2)
        by_b = self._summed_over_heads(self._b.shape, (x, by_states), self._with_state)
        by_c = self._summed_over_heads(self._c.shape, (by_output, states), self._with_state)
        by_scores = self._summed_over_heads(scores.shape, (x, by_output), self._within_chunks)
        kernel(self._c, by_scores, by_b, self._b, flops=self._of_scores)
        kernel(self._b, by_scores, by_c, self._c, flops=self._of_scores)
        kernel(x, by_output, scores, self._by_head(), flops=self._within_chunks // 2)  # for the decays
        return by_x

    def _by_head(self) -> Tensor:
        figures = self._x.new_empty((self._batch, self._heads, self._chunks, self._chunk), dtype=torch.float32)
        self._tally.kernel(figures)
        return figures

    def _states(self, dtype: torch.dtype) -> Tensor:
        return self._x.new_empty((self._batch, self._chunks, self._heads, self._size, self._state), dtype=dtype)

    def _passed_states(self, dtype: torch.dtype) -> Tensor:
        """Gives the state at the start of each chunk, from what each chunk adds to it."""
        added = self._states(torch.float32)
        self._tally.kernel(self._x, self._b, added, flops=self._with_state)
        states = self._states(dtype)
        self._tally.kernel(added, states)
        return states

    def _scores(self) -> Tensor:
        shape = (self._batch, self._chunks, self._groups, self._chunk, self._chunk)
        scores = self._x.new_empty(shape, dtype=torch.float32)
        self._tally.kernel(self._b, self._c, scores, flops=self._of_scores)
        return scores

    def _summed_over_heads(self, shape: torch.Size, read: tuple[Tensor, ...], flops: int) -> Tensor:
        """A group's heads are summed in as many parts as keep the GPU busy."""
        in_a_group = self._heads // self._groups
        in_a_part = min(math.ceil(self._batch * self._chunks * self._heads / MULTIPROCESSORS), in_a_group)
        parts = self._x.new_empty((math.ceil(in_a_group / in_a_part), *shape), dtype=torch.float32)
        self._tally.kernel(*read, parts, flops=flops)
        return parts.sum(0)


class _ChunkScan(torch.autograd.Function):
    """Keeps its inputs and its output. The backward pass makes the states again."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, chunk: int, *inputs: Any) -> Tensor:
        x, _, B, C, z, *_ = inputs
        output, ungated, decays = _Scan(tally, chunk, x, B, C).forward(z)
        ctx.save_for_backward(ungated, decays, *inputs)
        ctx.tally, ctx.chunk = tally, chunk
        return output

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        ungated, _, x, dt, B, C, z, *small = ctx.saved_tensors
        by_dt, by_b, by_c = map(torch.empty_like, (dt, B, C))
        by_z = None
        if z is not None:
            by_z = torch.empty_like(z)
            by_output = _through_the_gate(ctx.tally, by_output, ungated, z, by_z)
        by_x = _Scan(ctx.tally, ctx.chunk, x, B, C).backward(by_output)
        return None, None, by_x, by_dt, by_b, by_c, by_z, *map(gradient_of, small)


class _WholeLayer(torch.autograd.Function):
    """Keeps its input and the scan's output. The backward pass makes the convolution and the norm again."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, sizes: tuple[int, ...], zxbcdt: Tensor, *weights: Any) -> Tensor:
        conv_weight, _, norm_weight, out_weight, out_bias, *_ = weights
        z, xbc = _gate_and_input(zxbcdt, sizes, len(conv_weight))
        scan = _scan_of(tally, sizes, xbc)
        output, ungated, _ = scan.forward(z if norm_weight is None else None)
        scales = None
        if norm_weight is not None:
            output, scales = torch.empty_like(ungated), z.new_empty((*z.shape[:2], sizes[-1]), dtype=torch.float32)
            tally.kernel(ungated, z, output, scales)
        ctx.save_for_backward(zxbcdt, ungated, scales, *weights)
        ctx.tally, ctx.sizes = tally, sizes
        output = output.flatten(2)
        return output if out_weight is None else (output @ out_weight.T).add_(0 if out_bias is None else out_bias)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        zxbcdt, ungated, _, conv_weight, conv_bias, norm_weight, out_weight, *small = ctx.saved_tensors
        tally, sizes = ctx.tally, ctx.sizes
        gated = None if out_weight is None else torch.empty_like(ungated)
        z, xbc = _gate_and_input(zxbcdt, sizes, len(conv_weight))
        scan = _scan_of(tally, sizes, xbc)
        by_zxbcdt, by_convolved = torch.empty_like(zxbcdt), torch.empty_like(xbc)
        by_z, by_xbc = _gate_and_input(by_zxbcdt, sizes, len(conv_weight))

        by_gated = by_output if out_weight is None else by_output @ out_weight
        by_ungated = _through_the_gate(tally, by_gated, ungated, z, by_z, gated)
        by_norm_weight = None if norm_weight is None else norm_gradient(norm_weight)
        scan.backward(by_ungated, by_convolved[..., : z.shape[-1]])
        by_out_weight = None if gated is None else by_output.flatten(0, 1).T @ gated.flatten(2).flatten(0, 1)
        by_conv = convolution_gradients(tally, _aligned(xbc), conv_weight, conv_bias, by_convolved, _aligned(by_xbc))
        return None, None, by_zxbcdt, *by_conv, by_norm_weight, by_out_weight, *map(gradient_of, small)


def _gate_and_input(zxbcdt: Tensor, sizes: tuple[int, ...], convolved_width: int) -> tuple[Tensor, Tensor]:
    """Gives the gate, and what goes into the convolution. After them comes a step for each head."""
    _, heads, size, _ = sizes
    start = zxbcdt.shape[-1] - heads - convolved_width
    return zxbcdt[..., start - heads * size : start], zxbcdt[..., start:-heads]


def _scan_of(tally: Tally, sizes: tuple[int, ...], xbc: Tensor) -> _Scan:
    chunk, heads, size, groups = sizes
    x, bc = convolved(tally, _aligned(xbc)).tensor_split([heads * size], dim=-1)
    B, C = bc.unflatten(-1, (2 * groups, -1)).chunk(2, dim=2)
    return _Scan(tally, chunk, x.unflatten(-1, (heads, size)), B, C)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.stride(1) % _ALIGNMENT else tensor


def _through_the_gate(tally: Tally, by_gated: Tensor, ungated: Tensor, *moved: Tensor | None) -> Tensor:
    by_ungated = torch.empty_like(ungated)
    tally.kernel(by_gated, ungated, by_ungated, *moved)
    return by_ungated
