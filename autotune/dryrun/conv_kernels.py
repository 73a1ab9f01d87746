"""Stand-ins for the short convolution before a recurrence, and for the gated norm after it.

Each allocates and saves what its original does: the first in causal-conv1d 1.6, the second in flash-linear-attention.
"""

from typing import Any

import torch

from autotune.dryrun.tally import Tally

Tensor = torch.Tensor
MULTIPROCESSORS = 132  # of an H100; kernels split their sums by this number


def causal_conv1d_fn(tally: Tally, x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """Convolves each channel of `x`, which is [batch, channels, length], and applies the activation."""
    return _Convolution.apply(tally, x, weight, bias)


def convolved(tally: Tally, x: Tensor) -> Tensor:
    """Is the forward kernel, which Mamba's fused functions call too."""
    output = torch.empty_like(x)
    tally.kernel(x, output)
    return output


def convolution_gradients(
    tally: Tally, x: Tensor, weight: Tensor, bias: Tensor | None, by_output: Tensor, by_x: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Is the backward kernel. It writes `by_x`, and gives the gradients of the weight and the bias."""
    by_weight = torch.zeros_like(weight, dtype=torch.float32)
    tally.kernel(x, by_output, by_x)
    return by_weight.to(weight.dtype), gradient_of(bias)


def gradient_of(parameter: Tensor | None) -> Tensor | None:
    """Gives the gradient of a small parameter that a kernel may do without."""
    return None if parameter is None else torch.zeros_like(parameter)


def norm_gradient(weight: Tensor) -> Tensor:
    """Gives the gradient of a norm's weight, of which each multiprocessor sums a part."""
    parts = weight.new_empty((MULTIPROCESSORS, *weight.shape), dtype=torch.float32)
    return parts.sum(0).to(weight.dtype)


def _with_a_dense_axis(x: Tensor) -> Tensor:
    return x if 1 in x.stride()[1:] else x.contiguous()


class _Convolution(torch.autograd.Function):
    """Keeps only its input, where torch also keeps what goes into the activation."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = _with_a_dense_axis(x)
        ctx.save_for_backward(x, weight, bias)
        ctx.tally = tally
        return convolved(tally, x)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        by_output = _with_a_dense_axis(by_output)
        by_x = torch.empty_like(x)
        return None, by_x, *convolution_gradients(ctx.tally, x, weight, bias, by_output, by_x)


class GatedNorm(torch.autograd.Function):
    """Keeps its two inputs and one figure for each row, where torch keeps several copies in fp32."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, hidden: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        hidden, gate = hidden.contiguous(), gate.contiguous()
        output = torch.empty_like(hidden)
        scales = hidden.new_empty(hidden.shape[:-1], dtype=torch.float32)
        tally.kernel(hidden, gate, output, scales)
        ctx.save_for_backward(hidden, gate, weight, scales)
        ctx.tally = tally
        return output

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, gate, weight, scales = ctx.saved_tensors
        by_output = by_output.contiguous()
        by_hidden, by_gate = torch.empty_like(hidden), torch.empty_like(gate)
        ctx.tally.kernel(by_output, hidden, gate, scales, by_hidden, by_gate)
        return None, by_hidden, by_gate, norm_gradient(weight)
