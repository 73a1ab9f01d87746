"""Find the fastest DeepSpeed config that fits your memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.api.estimate import estimate
    from autotune.api.plan import plan
    from autotune.api.result import NothingFits, Result, load
    from autotune.api.tune import tune
    from autotune.spec.errors import BadInput, RunFailed

__all__ = ["BadInput", "NothingFits", "Result", "RunFailed", "estimate", "load", "plan", "tune"]

# Loaded on first use, so that `--help` and the ranks do not pay for them.
_HOMES = {
    "BadInput": "spec.errors",
    "RunFailed": "spec.errors",
    "NothingFits": "api.result",
    "Result": "api.result",
    "load": "api.result",
    "tune": "api.tune",
    "estimate": "api.estimate",
    "plan": "api.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute '{name}'")
    return getattr(importlib.import_module(f"autotune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
