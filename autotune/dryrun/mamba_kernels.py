"""Stand-ins for the selective scan of the first Mamba, as mamba-ssm 2.3 has it.

Each allocates and saves what its original does, and counts its kernels' work. The arguments have that package's names:
`u` is the input, `delta` the step, `z` the gate, all [batch, channels, length], and `A` is [channels, state].
"""

import math
from typing import Any

import torch

from autotune.dryrun.conv_kernels import convolution_gradients, convolved, gradient_of
from autotune.dryrun.tally import Tally

Tensor = torch.Tensor
_CHUNK = 2048  # tokens, after each of which the scan writes its state
_FLOPS_OF_A_STATE = 9  # for each token: its decay, the input's share, a parallel scan's two products, and the output
_BACKWARD_OVER_FORWARD = 3  # the scan again, the reverse scan, and the gradients


def selective_scan_fn(
    tally: Tally,
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    """Scans a sequence, without ever holding the state of each token."""
    output = _SelectiveScan.apply(tally, u, delta, A, B, C, D, z, delta_bias)
    return (output, A.new_empty((len(u), *A.shape))) if return_last_state else output


def mamba_inner_fn(tally: Tally, xz: Tensor, *weights: Any, delta_bias: Tensor | None = None, **_: Any) -> Any:
    """Does all of a Mamba layer after its first projection."""
    conv_weight, conv_bias, x_weight, delta_weight, out_weight, out_bias, A, _b, _c, D = weights
    return _Inner.apply(
        tally, xz, conv_weight, conv_bias, x_weight, delta_weight, out_weight, out_bias, A, D, delta_bias
    )


class _SelectiveScan(torch.autograd.Function):
    """Keeps its inputs, a state for each chunk, and the output before the gate."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, *inputs: Any) -> Tensor:
        u, delta, A, B, C, D, z, delta_bias = map(_dense_in_time, inputs)
        states, ungated, output = _scan(tally, u, delta, A, z)
        ctx.save_for_backward(u, delta, A, B, C, D, z, delta_bias, states, None if z is None else ungated)
        ctx.tally = tally
        return output

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        u, delta, A, B, C, D, z, delta_bias, _, ungated = ctx.saved_tensors
        by_z = None if z is None else torch.empty_like(z)
        by_u, by_delta = _scan_backward(ctx.tally, u, delta, A, _dense_in_time(by_output), z, ungated, by_z)
        by_a, by_b, by_c, by_d, by_bias = map(gradient_of, (A, B, C, D, delta_bias))
        return None, by_u, by_delta, by_a, by_b, by_c, by_d, by_z, by_bias


class _Inner(torch.autograd.Function):
    """Keeps its input and the scan's output. The backward pass makes the convolution and the step again."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, xz: Tensor, *weights: Any) -> Tensor:
        _, _, x_weight, delta_weight, out_weight, out_bias, A, _, _ = weights
        xz = _dense_in_time(xz)
        x, z = xz.chunk(2, dim=1)
        u = convolved(tally, x)
        projected = _by_token(u) @ x_weight.T  # the step in few dimensions, B and C
        states, ungated, gated = _scan(tally, u, _step(projected, delta_weight, u), A, z)
        ctx.save_for_backward(xz, projected, states, ungated, *weights)
        ctx.tally = tally
        output = _by_token(gated) @ out_weight.T
        return output.view(len(xz), -1, len(out_weight)).add_(0 if out_bias is None else out_bias)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        xz, projected, _, ungated, conv_weight, conv_bias, x_weight, delta_weight, out_weight, *small = (
            ctx.saved_tensors
        )
        tally, A, rank = ctx.tally, small[1], delta_weight.shape[1]
        x, z = xz.chunk(2, dim=1)
        u = convolved(tally, x)
        delta = _step(projected, delta_weight, u)
        by_xz = torch.empty_like(xz)
        by_x, by_z = by_xz.chunk(2, dim=1)
        by_output = by_output.flatten(0, 1)
        by_gated = out_weight.T @ by_output.T
        gated = torch.empty_like(ungated)
        by_u, by_delta = _scan_backward(tally, u, delta, A, by_gated, z, ungated, by_z, gated)

        by_out_weight = by_output.T @ _by_token(gated)
        by_projected = torch.empty_like(projected)
        by_delta_weight = _by_token(by_delta).T @ projected[:, :rank]
        by_projected[:, :rank] = _by_token(by_delta) @ delta_weight
        by_x_weight = by_projected.T @ _by_token(u)
        by_u = _by_token(by_u).T.addmm_(x_weight.T, by_projected.T)
        by_conv = convolution_gradients(tally, x, conv_weight, conv_bias, by_u, by_x)
        return None, by_xz, *by_conv, by_x_weight, by_delta_weight, by_out_weight, *map(gradient_of, small)


def _scan(tally: Tally, u: Tensor, delta: Tensor, A: Tensor, z: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the chunks' states, and the output before and after the gate."""
    batch, channels, length = u.shape
    gated = None if z is None else torch.empty_like(z)
    ungated = torch.empty_like(delta)
    states = A.new_empty((batch, channels, math.ceil(length / _CHUNK), 2 * A.shape[1]))
    tally.kernel(u, delta, z, ungated, gated, states, flops=_flops(u, A), on_tensor_cores=False)
    return states, ungated, ungated if gated is None else gated


def _scan_backward(tally: Tally, u: Tensor, delta: Tensor, A: Tensor, *moved: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gives the gradients of the input and of the step."""
    by_u, by_delta = torch.empty_like(u), torch.empty_like(delta)
    flops = _BACKWARD_OVER_FORWARD * _flops(u, A)
    tally.kernel(u, delta, by_u, by_delta, *moved, flops=flops, on_tensor_cores=False)
    return by_u, by_delta


def _flops(u: Tensor, A: Tensor) -> int:
    return _FLOPS_OF_A_STATE * u.numel() * A.shape[1]


def _step(projected: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    batch, channels, length = like.shape
    return (weight @ projected[:, : weight.shape[1]].T).view(channels, batch, length).transpose(0, 1)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _dense_in_time(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()
