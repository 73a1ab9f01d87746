"""Stand-ins for the optimizers of optional packages, so that a dry run needs neither those nor their kernels.

Each has its original's name, and allocates what its original allocates. Their scalar factors are arbitrary, because
no value is computed.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from autotune.dryrun import backend
from autotune.dryrun.tally import Tally
from autotune.spec.optimizers import EMBEDDING_NAMES, QUERY_KEY_NAMES
from autotune.training import optimizers
from autotune.training.compat.deepspeed_api import has_muon
from autotune.training.compat.muon import leave_muon_uncompiled
from autotune.training.compat.patching import replace

_PARAMETER_PASSES = 3  # a kernel reads a parameter and its gradient, and writes the parameter
_STATE_PASSES = 2  # it reads and writes its state
_TEMPORARY_PASSES = 4  # we assume that torch code writes and reads each temporary twice


class _StandIn(torch.optim.Optimizer):
    """A stand-in is an optimizer that only allocates, and counts its traffic."""

    tally: Tally

    def __init__(self, parameters: Iterable[Any], **options: Any) -> None:
        super().__init__(parameters, options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self._update()

    def _update(self) -> None:
        raise NotImplementedError

    def _with_gradients(self) -> Iterator[tuple[dict[str, Any], torch.Tensor, dict[str, Any]]]:
        """Yields each parameter that has a gradient, between its group and its state."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    yield group, parameter, self.state[parameter]

    def _run_kernel(self, parameter: torch.Tensor, host_temporaries: int) -> None:
        """Imitates bitsandbytes, which works in place on a GPU, and on the host is torch code with fp32 temporaries."""
        state_bytes = sum(tensor.nbytes for tensor in self.state[parameter].values())
        self.tally.traffic(_PARAMETER_PASSES * parameter.nbytes + _STATE_PASSES * state_bytes, parameter.device)
        # The meter of a CPU rank does not see into a kernel, so only offload from a GPU counts the temporaries.
        is_offloaded = parameter.is_cpu and hasattr(torch, backend.NAME)
        if is_offloaded:
            temporaries = parameter.new_empty(host_temporaries * parameter.numel(), dtype=torch.float32)
            self.tally.traffic(_TEMPORARY_PASSES * temporaries.nbytes, parameter.device)


class AdamW8bit(_StandIn):
    """Stands in for bitsandbytes' AdamW, whose two moments take a byte for each element and a scale for each block."""

    _MIN_QUANTIZED = 4096  # elements; bitsandbytes keeps the moments of a smaller parameter in fp32
    _BLOCK = 256  # elements that share a scale

    def _update(self) -> None:
        for _, parameter, state in self._with_gradients():
            if not state:
                self._make_state(parameter, state)
            self._run_kernel(parameter, host_temporaries=5)

    def _make_state(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        if parameter.numel() >= self._MIN_QUANTIZED:
            dtype = torch.uint8
            blocks = math.ceil(parameter.numel() / self._BLOCK)
        else:
            dtype = torch.float32
            blocks = 0
        for moment in (1, 2):
            state[f"state{moment}"] = torch.zeros_like(parameter, dtype=dtype)
            state[f"absmax{moment}"] = parameter.new_zeros(blocks, dtype=torch.float32)


class Lion32bit(_StandIn):
    """Stands in for bitsandbytes' Lion, which keeps one moment in fp32."""

    def _update(self) -> None:
        for _, parameter, state in self._with_gradients():
            if not state:
                state["state1"] = torch.zeros_like(parameter, dtype=torch.float32)
            self._run_kernel(parameter, host_temporaries=3)


class Adam_mini(_StandIn):
    """Stands in for Adam-mini 1.0.3, which keeps a whole second moment only for embeddings."""

    def __init__(self, named: Iterable[tuple[str, Any]], dim: int, n_heads: int, **options: Any) -> None:
        super().__init__([{"name": name, "params": parameter} for name, parameter in named], **options)
        self._head_size = dim * dim // n_heads
        self.world_size = 1

    def _update(self) -> None:
        kept = {}  # the original's local variables, each of which lives until a later parameter replaces it
        for group, parameter, state in self._with_gradients():
            gradient = parameter.grad
            assert gradient is not None
            if "m" not in state:
                state["m"] = torch.zeros_like(parameter)
            state["m"].lerp_(gradient, 0.1)
            if any(part in group["name"] for part in EMBEDDING_NAMES):
                if "v" not in state:
                    state["v"] = torch.zeros_like(parameter)
                state["v"].mul_(0.9).addcmul_(gradient, gradient)
                kept["denominator"] = state["v"].sqrt() / 2
                parameter.addcdiv_(state["m"], kept["denominator"])
                continue
            if any(part in group["name"] for part in QUERY_KEY_NAMES):
                kept["denominator"] = gradient.view(-1, self._head_size).square().mean(1)
            else:
                kept["denominator"] = gradient.square().sum()
                if self.world_size > 1:
                    dist.all_reduce(kept["denominator"])
            kept["update"] = state["m"] * 2
            parameter.add_(-kept["update"].mul_(2))


_STAND_INS = {"adam_mini": Adam_mini, "adamw_8bit": AdamW8bit, "lion": Lion32bit}


def replace_optional_optimizers(tally: Tally) -> None:
    """Makes the training loop build the stand-ins, and run Muon without compiling it."""
    _StandIn.tally = tally

    def optimizer_class(name: str) -> Any:
        return _STAND_INS.get(name) or original(name)

    original = replace(optimizers, "optimizer_class", optimizer_class)
    if has_muon():
        leave_muon_uncompiled()
