"""Patches that let an older DeepSpeed train on CPU ranks, where it counts on what only NCCL does."""

import contextlib
from collections.abc import Callable
from typing import Any

from deepspeed import comm

from autotune.spec.data import Config
from autotune.training.compat.patching import replaced, wrap


def mend_gathering() -> None:
    """Applies both patches. They change nothing in a version that does not need them."""
    _wait_for_every_gather()
    wrap("deepspeed.comm.torch", "TorchBackend.all_gather_into_tensor", _gather_without_autograd)


def _gather_without_autograd(gather: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: Config) -> Any:
    """In 0.18.9, the flat buffer of stages 1 and 2 requires a gradient, and so Gloo refuses to write into it."""
    output = kwargs.get("output_tensor")
    if output is not None and output.requires_grad:
        kwargs = kwargs | {"output_tensor": output.detach(), "input_tensor": kwargs["input_tensor"].detach()}
    return gather(*args, **kwargs)


def _wait_for_every_gather() -> None:
    """An older stage 3 gathers a module's parameters and waits only for the last, as NCCL allows.

    Gloo ends them in any order, so a late one overwrites weights that were just loaded, and the loss is NaN.
    """

    def gather_in_turn(gather: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: Config) -> Any:
        with contextlib.ExitStack() as patches:
            for name in ("all_gather", "all_gather_into_tensor"):
                patches.enter_context(replaced(comm, name, _waited_for(getattr(comm, name))))
            return gather(*args, **kwargs)

    wrap("deepspeed.runtime.zero.partition_parameters", "Init._allgather_params_coalesced", gather_in_turn)


def _waited_for(collective: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        handle = collective(*args, **kwargs)
        if handle:
            handle.wait()
        return handle

    return run
