"""The one place where an engine's forward, backward and step are wrapped."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config, Phase
from autotune.training.compat.patching import replace

Rehearsal = tuple[Phase, Callable[[], object]]  # a call that counts for its phase's peak, and not for the speed


class Hooks:
    """Is told about an engine's calls, whoever makes them. Each method does nothing unless it is overridden.

    Hooks nest: the `after_` methods are called in the reverse order, so the last in a list is nearest to the engine.
    """

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        """Is called once the engine has started, while its methods are still its own."""

    def before_forward(self, args: tuple[Any, ...], kwargs: Config) -> None:
        """Is called before every forward pass, also one without gradients."""

    def after_forward(self) -> None:
        """Is called after a forward pass that raised no error."""

    def before_backward(self, loss: torch.Tensor) -> None:
        """Is called before every backward pass."""

    def after_backward(self) -> None:
        """Is called after a backward pass that raised no error."""

    def before_step(self) -> None:
        """Is called before every step, also one that only accumulates."""

    def after_step(self) -> None:
        """Is called after a step that raised no error."""

    def on_error(self, error: Exception) -> None:
        """Is called when the engine or a hook has raised an error, before the training loop sees it."""

    def on_phase(self, phase: Phase) -> None:
        """Is called by the observer whenever a phase begins."""

    def rehearsals(self) -> list[Rehearsal]:
        """Gives what the observer is to run once after the warm-up, when the workload's own rehearsals are over."""
        return []

    def findings(self, has_failed: bool) -> Config:
        """Gives fields of a `RankReport` when the training is over."""
        return {}


def attach_hooks(engine: DeepSpeedEngine, hooks: Sequence[Hooks]) -> None:
    """Has the engine call the hooks from now on."""
    for hook in hooks:
        hook.on_attach(engine)
    calls = _HookedCalls(engine, hooks)
    replace(engine, "forward", calls.forward)
    replace(engine, "backward", calls.backward)
    replace(engine, "step", calls.step)


class _HookedCalls:
    """Stands in for an engine's three methods, and calls the hooks round the originals."""

    def __init__(self, engine: DeepSpeedEngine, hooks: Sequence[Hooks]) -> None:
        self._forward = engine.forward
        self._backward = engine.backward
        self._step = engine.step
        self._hooks = hooks

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._telling_of_errors():
            for hook in self._hooks:
                hook.before_forward(args, kwargs)
            output = self._forward(*args, **kwargs)
            for hook in reversed(self._hooks):
                hook.after_forward()
        return output

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._telling_of_errors():
            for hook in self._hooks:
                hook.before_backward(loss)
            scaled_loss = self._backward(loss, *args, **kwargs)
            for hook in reversed(self._hooks):
                hook.after_backward()
        return scaled_loss

    def step(self, *args: Any, **kwargs: Any) -> None:
        with self._telling_of_errors():
            for hook in self._hooks:
                hook.before_step()
            self._step(*args, **kwargs)
            for hook in reversed(self._hooks):
                hook.after_step()

    @contextlib.contextmanager
    def _telling_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for hook in self._hooks:
                hook.on_error(error)
            raise
