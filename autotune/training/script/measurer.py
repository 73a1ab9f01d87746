"""Measures one candidate inside the script."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from autotune.spec.data import Config
from autotune.spec.trial import Trial
from autotune.spec.workload import Survey
from autotune.training import learning
from autotune.training.attention import note_attention_kernel
from autotune.training.batch import main_input, stretched
from autotune.training.device import Device
from autotune.training.live import read_live
from autotune.training.model_knobs import set_attention, set_checkpointing
from autotune.training.observer import Observer
from autotune.training.script.frameworks import Frameworks


class KnobIgnored(RuntimeError):
    """The script undid a knob, so the trial would measure another candidate."""


class Measurer:
    def __init__(
        self,
        trial: Trial,
        survey: Survey,
        frameworks: Frameworks,
        device: Device,
        observer: Observer,
        finish: Callable[[], None],
    ) -> None:
        self._trial, self._survey, self._frameworks = trial, survey, frameworks
        self._device, self._observer, self._finish = device, observer, finish
        self._live: Config = {}
        self._weights: list[float] = []
        self._tokens: list[Any] = []  # per micro step of the update under way
        self._short_batch: Config | None = None
        self._engine: Any = None

    def engine_config(self, config: Config, arguments: Config) -> Config:
        """Sets the model's knobs. Those that stay as the script has them are left alone."""
        model, knobs, before = arguments["model"], self._trial.knobs, self._survey.knobs
        if knobs.get("attention", before.get("attention")) != before.get("attention"):
            set_attention(model, str(knobs["attention"]))
        if any(knobs.get(name, False) != before.get(name, False) for name in ("checkpointing", "offload_activations")):
            set_checkpointing(model, knobs)
        return self._frameworks.config() if self._frameworks.framework == "deepspeed" else config

    def attach(self, engine: Any) -> None:
        self._engine, observer = engine, self._observer
        if self._trial.knobs["compile"] and not self._survey.knobs["compile"]:
            engine.compile()
        longest = functools.partial(self._train_at_full_length, engine.forward, engine.backward, engine.step)
        observer.rehearse("backward", longest)
        if self._survey.has_evaluation:
            observer.rehearse("evaluate", self._frameworks.evaluate)
        observer.share_of_tokens = self._share_of_tokens
        note_attention_kernel(engine, self._live)
        observer.attach(engine)
        forward, step = engine.forward, engine.step
        rate = engine.basic_optimizer.defaults.get("lr")

        def counted_forward(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                self._note_batch(args, kwargs)
            return forward(*args, **kwargs)

        def last_step(*args: Any, **kwargs: Any) -> None:
            for group in engine.basic_optimizer.param_groups:  # in a schedule's warm-up, no weight would change
                group["lr"] = group.get("initial_lr") or rate or group.get("lr")
            step(*args, **kwargs)
            if observer.done:
                self._finish()

        engine.forward, engine.step = counted_forward, last_step

    def report(self) -> Config:
        """Fields of a `RankReport`."""
        changed = self._weights != learning.sample_weights(self._engine.module) if self._weights else None
        return {"live": self._live, "weights_changed": changed}

    def _note_batch(self, args: tuple[Any, ...], kwargs: Config) -> None:
        tensor = main_input([kwargs, args])
        if "micro_batch" not in self._live:
            self._live |= read_live(self._engine)
            self._weights = learning.sample_weights(self._engine.module)
            self._check_knobs(tensor)
        if tensor is None:
            return
        mask: Any = kwargs.get("attention_mask")
        is_padded = self._survey.lengths_vary and getattr(mask, "shape", None) == tensor.shape
        if not self._survey.has_tokens:
            self._tokens.append(len(tensor) * self._trial.seq_len)
        else:  # padding is no work done, and a larger micro batch has more of it
            self._tokens.append(mask.ne(0).sum() if is_padded else tensor.numel())
        is_short = "input_ids" in kwargs and not args and tensor.shape[1] < self._trial.seq_len
        if is_short and not self._short_batch and not self._observer.applied:
            self._short_batch = kwargs

    def _check_knobs(self, tensor: torch.Tensor | None) -> None:
        knobs, live = self._trial.knobs, dict(self._live)
        live["checkpointing"] = bool(live["checkpointed_layers"]) and (knobs["checkpointing"] or True)
        if "micro_batch" not in self._survey.pinned and tensor is not None:
            live["micro_batch"] = len(tensor)
        for name in knobs:
            if name != "overlap_comm" and live.get(name, knobs[name]) != knobs[name]:  # a CPU turns that one off
                raise KnobIgnored(f"{name}={knobs[name]} did not take effect: the script runs with {live[name]}")

    def _share_of_tokens(self) -> float:
        trial = self._trial
        full = trial.accumulation_run * int(trial.knobs["micro_batch"]) * trial.seq_len
        share = torch.tensor(float(sum(self._tokens)) / full or 1.0, device=self._device.name)
        dist.all_reduce(share)
        self._tokens = []
        return float(share) / trial.gpus

    def _train_at_full_length(self, forward: Any, backward: Any, step: Any) -> None:
        """One update on a batch stretched to the longest sequence, which the script may meet only hours in."""
        engine, batch, self._short_batch = self._engine, self._short_batch, None
        lacks_one = self._device.highest([float(not batch)])[0]
        if lacks_one or not batch:
            return
        batch = stretched(batch, self._trial.seq_len)
        boundary, micro_steps = engine._is_gradient_accumulation_boundary, engine.micro_steps
        for is_last in [False] * (self._trial.accumulation > 1) + [True]:
            engine.set_gradient_accumulation_boundary(is_last)
            backward(_loss_of(forward(**batch)))
            step()
        engine._is_gradient_accumulation_boundary, engine.micro_steps = boundary, micro_steps


def _loss_of(output: Any) -> torch.Tensor:
    """The model's own, or else a language model's on the first tensor that it returns."""
    if (loss := getattr(output, "loss", output)) is not None and torch.is_tensor(loss) and not loss.dim():
        return loss
    logits = main_input(output)
    assert logits is not None
    return logits.float().log_softmax(-1).mean()
