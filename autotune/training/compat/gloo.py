"""A patch that lets stage 3 of an older DeepSpeed start on CPU ranks."""

import contextlib
from collections.abc import Callable
from typing import Any

from deepspeed import comm

from autotune.training.compat.patching import replaced, wrap


def wait_for_every_gather() -> None:
    """Such a version gathers a module's parameters and waits only for the last, as NCCL allows.

    Gloo ends them in any order, so a late one overwrites weights that were just loaded, and the loss is NaN.
    """

    def gather_in_turn(gather: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
