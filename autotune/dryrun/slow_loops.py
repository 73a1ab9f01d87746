"""Runs a torch function with a long Python loop once for each shape, and then only repeats its cost.

Without its fast kernel, a recurrent layer makes many thousands of operations, and every such layer makes the same ones.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from autotune.dryrun import op_shapes
from autotune.dryrun.device import DryDevice
from autotune.dryrun.tally import Tally
from autotune.spec.estimate import Work

Tensor = torch.Tensor
_TURNS = 16  # the host's work and the device's are recorded in turns, so that they overlap as they do in the loop
_OPERATIONS_FOR_A_LAUNCH = 2  # that take the host as long, rounded from the constants of the time model


class _Pass(NamedTuple):
    """The cost of a forward or a backward pass."""

    work: Work
    kernels: int
    peak_bytes: int  # above what was held before it
    largest_bytes: int  # of its allocations


class _Cost(NamedTuple):
    """All that a call does which a dry run can see."""

    output: op_shapes.Output
    returns_a_state: bool  # as None, after the output
    saved_inputs: list[int]  # their positions
    saved_bytes: int  # besides those inputs
    forward: _Pass
    backward: _Pass | None


class SlowLoop:
    """Is called like the function that it stands for, and has the same peaks and the same work."""

    def __init__(self, function: Callable[..., Any], tally: Tally) -> None:
        self._function = function
        self._tally = tally
        self._costs: dict[Any, _Cost] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("output_final_state") or kwargs.get("return_last_state"):  # for generation, which runs once
            return self._function(*args, **kwargs)
        tensors: list[Tensor] = []
        shapes = op_shapes.describe((args, tuple(kwargs.values())), tensors)
        needs_gradients = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        key = repr((shapes, list(kwargs), needs_gradients))
        if key not in self._costs:
            # A new thread is free of the dry device, of a checkpoint's hooks, and of any backward pass under way.
            with ThreadPoolExecutor(1) as thread:
                self._costs[key] = thread.submit(self._measure, args, kwargs, needs_gradients).result()
        cost = self._costs[key]
        output = _Repeat.apply(self._tally, cost, *tensors)
        return (output, None) if cost.returns_a_state else output

    def _measure(self, args: Any, kwargs: dict[str, Any], needs_gradients: list[bool]) -> _Cost:
        """Runs the function and its backward pass on a dry device of their own."""
        request = self._tally.request
        device = DryDevice(request.model_copy(update={"trial": request.trial.model_copy(update={"device": "cpu"})}))
        ledger = device.ledger
        inputs: list[Tensor] = []
        saved = set()

        def new_input(like: Tensor) -> Tensor:
            inputs.append(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu"))
            return inputs[-1].requires_grad_(needs_gradients[len(inputs) - 1])

        def note_saved(tensor: Tensor) -> Tensor:
            saved.add(ledger.find(tensor))
            return tensor.detach()

        with device.mode, torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
            args, kwargs = op_shapes.replace_tensors((args, kwargs), new_input)
            before = ledger.device_bytes
            result, forward = _measured(device, lambda: self._function(*args, **kwargs))
            output = result[0] if isinstance(result, tuple) else result
            saved_bytes = max(0, ledger.device_bytes - before - output.nbytes)
            backward = None
            if output.requires_grad:
                wanted, by_output = [tensor for tensor in inputs if tensor.requires_grad], torch.empty_like(output)
                _, backward = _measured(
                    device, lambda: torch.autograd.grad(output, wanted, by_output, allow_unused=True)
                )
        return _Cost(
            output=op_shapes.Output(tuple(output.shape), output.stride(), output.dtype, output.nbytes),
            returns_a_state=isinstance(result, tuple),
            saved_inputs=[position for position, tensor in enumerate(inputs) if ledger.find(tensor) in saved],
            saved_bytes=saved_bytes,
            forward=forward,
            backward=backward,
        )


def _measured(device: DryDevice, call: Callable[[], Any]) -> tuple[Any, _Pass]:
    ledger = device.ledger
    start, before, kernels = len(ledger.on_device), ledger.device_bytes, device.tally.kernels
    device.tally.take()
    ledger.take_peak()
    result = call()
    largest = max(entry.size for entry in ledger.on_device[start:])
    return result, _Pass(device.tally.take(), device.tally.kernels - kernels, ledger.take_peak()[0] - before, largest)


class _Repeat(torch.autograd.Function):
    """Holds as many bytes as the loop did, at its peaks and between its passes, in blocks no larger than its own."""

    @staticmethod
    def forward(ctx: Any, tally: Tally, cost: _Cost, *inputs: Tensor) -> Tensor:
        device = inputs[0].device
        _repeat(tally, cost.forward, device)
        kept = _blocks(cost.saved_bytes, cost.forward.largest_bytes, device)
        ctx.save_for_backward(*kept, *(inputs[position] for position in cost.saved_inputs))
        ctx.tally, ctx.cost = tally, cost
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return torch.empty(cost.output.shape, dtype=cost.output.dtype, device=device)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        _saved = ctx.saved_tensors  # which a checkpoint makes again now
        _repeat(ctx.tally, ctx.cost.backward, by_output.device)
        gradients = [
            by_output.new_empty(shape, dtype=dtype) if is_needed else None
            for (shape, dtype), is_needed in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *gradients


def _repeat(tally: Tally, measured: _Pass, device: torch.device) -> None:
    _temporaries = _blocks(measured.peak_bytes, measured.largest_bytes, device)
    work = measured.work
    for _ in range(_TURNS):
        tally.recorder.operations += work.operations // _TURNS
        tally.recorder.skip(operations=_OPERATIONS_FOR_A_LAUNCH * measured.kernels // _TURNS)
        tally.traffic(int(work.bytes_moved) // _TURNS, device)
        tally.products(int(work.flops) // _TURNS, int(work.matmul_bytes) // _TURNS, is_16_bit=False)


def _blocks(total: int, largest: int, device: torch.device) -> list[Tensor]:
    """They are of floats, because the dry device gives real memory to all but very large tensors of integers."""
    count = math.ceil(total / largest)
    return [torch.empty(total // count // 4, dtype=torch.float32, device=device) for _ in range(count)]
