"""Collects the proof that a trial trained its candidate: the live knobs, the kernel that ran, and changed weights."""

import contextlib
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config
from autotune.training import learning
from autotune.training.attention import KernelListener
from autotune.training.compat.torch_api import can_watch_compiled_code
from autotune.training.hooks import Hooks
from autotune.training.live import read_live
from autotune.training.patches.attention import ATTENTION


class Evidence(Hooks):
    """Reads a real rank's engine before it trains, and again at the end. A dry run has no values to read."""

    def __init__(self, waits_for_a_batch: bool) -> None:
        """A script may still change its model after the engine has started, so its trial `waits_for_a_batch`."""
        self._waits_for_a_batch = waits_for_a_batch
        self._engine: DeepSpeedEngine = None
        self._live: Config = {}
        self._has_read = False
        self._first_weights: list[float] = []
        self._listener: KernelListener | None = KernelListener()  # None after the first forward pass
        self._listening = contextlib.ExitStack()

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        if not self._waits_for_a_batch:
            self._read()

    def before_forward(self, args: tuple[Any, ...], kwargs: Config) -> None:
        if not self._has_read and torch.is_grad_enabled():
            self._read()
        if self._live.get("compile") and not can_watch_compiled_code():
            self._listener = None
        if self._listener:
            self._listening.enter_context(self._listener)

    def after_forward(self) -> None:
        if self._listener:
            self._listening.close()
            self._live["attention_kernel"] = self._listener.kernel(has_attention=ATTENTION.name in self._live)
            self._listener = None

    def on_error(self, error: Exception) -> None:
        self._listening.close()

    def findings(self, has_failed: bool) -> Config:
        findings: Config = {"live": self._live}
        if self._first_weights and not has_failed:
            findings["weights_changed"] = learning.sample_weights(self._engine.module) != self._first_weights
        return findings

    def _read(self) -> None:
        self._has_read = True
        self._live |= read_live(self._engine)
        self._first_weights = learning.sample_weights(self._engine.module)
