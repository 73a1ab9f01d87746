"""Stand-ins for the optimizers of optional packages, so that a dry run needs neither those nor their kernels.

Each has its original's name, and allocates what its original allocates.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from autotune.dryrun import backend
from autotune.dryrun.tally import Tally
from autotune.spec.optimizers import EMBEDDING_NAMES, QUERY_KEY_NAMES
from autotune.training import optimizers


class _StandIn(torch.optim.Optimizer):
    tally: Tally

    def __init__(self, parameters: Iterable[Any], **options: Any) -> None:
        super().__init__(parameters, options)

    def _due(self) -> Iterator[tuple[dict[str, Any], torch.Tensor, dict[str, Any]]]:
        for group in self.param_groups:
            yield from ((group, p, self.state[p]) for p in group["params"] if p.grad is not None)

    def _run_kernel(self, parameter: torch.Tensor, host_temporaries: int) -> None:
        """Those of bitsandbytes work in place on a GPU. On the host they are torch code, with fp32 temporaries."""
        state = sum(tensor.nbytes for tensor in self.state[parameter].values())
        self.tally.traffic(3 * parameter.nbytes + 2 * state, parameter.device)
        # The meter of a CPU rank does not see into a kernel, so only offload from a GPU counts them.
        if parameter.is_cpu and hasattr(torch, backend.NAME):
            temporaries = parameter.new_empty(host_temporaries * parameter.numel(), dtype=torch.float32)
            self.tally.traffic(4 * temporaries.nbytes, parameter.device)


class AdamW8bit(_StandIn):
    _LEAST_QUANTIZED, _BLOCK = 4096, 256

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for _, parameter, state in self._due():
            if not state:
                is_quantized = parameter.numel() >= self._LEAST_QUANTIZED
                blocks = -(-parameter.numel() // self._BLOCK) * is_quantized
                for moment in (1, 2):
                    dtype = torch.uint8 if is_quantized else torch.float32
                    state[f"state{moment}"] = torch.zeros_like(parameter, dtype=dtype)
                    state[f"absmax{moment}"] = parameter.new_zeros(blocks, dtype=torch.float32)
            self._run_kernel(parameter, host_temporaries=5)


class Lion32bit(_StandIn):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for _, parameter, state in self._due():
            if not state:
                state["state1"] = torch.zeros_like(parameter, dtype=torch.float32)
            self._run_kernel(parameter, host_temporaries=3)


class Adam_mini(_StandIn):
    """Version 1.0.3."""

    def __init__(self, named: Iterable[tuple[str, Any]], dim: int, n_heads: int, **options: Any) -> None:
        super().__init__([{"name": name, "params": parameter} for name, parameter in named], **options)
        self._head_size, self.world_size = dim * dim // n_heads, 1

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        kept = {}  # the original's local variables, each of which lives until a later parameter replaces it
        for group, parameter, state in self._due():
            gradient = parameter.grad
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


def replace_optional_optimizers(tally: Tally) -> None:
    _StandIn.tally = tally
    stand_ins, original = (
        {"adam_mini": Adam_mini, "adamw_8bit": AdamW8bit, "lion": Lion32bit},
        optimizers.optimizer_class,
    )
    optimizers.optimizer_class = lambda name: stand_ins.get(name) or original(name)
    optimizers.leave_muon_uncompiled()
