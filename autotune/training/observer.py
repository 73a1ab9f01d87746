"""Measures an engine from the outside, so that any training loop can be observed."""

import contextlib
import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config, Phase
from autotune.spec.trial import TrialLength
from autotune.training.compat.deepspeed_api import counts_micro_steps
from autotune.training.devices.device import Device
from autotune.training.hooks import Hooks, Rehearsal, attach_hooks
from autotune.training.saving import gather_for_saving

# Under fp16 every skipped update lowers the loss scale. Gradients that overflow this often will not stop doing so.
_MAX_SKIPPED_UPDATES = 30


@dataclass(frozen=True)
class Observation:
    """What was seen of one rank, as far as it got."""

    findings: Config  # fields of a `RankReport`
    error: Exception | None = None
    phase: Phase = "start_up"  # in which it ended


class _Span(NamedTuple):
    """One call of the engine, between two of the device's stamps."""

    phase: Phase
    start: Any
    end: Any


_MicroStep = list[_Span]


class Observer(Hooks):
    """Times an engine's calls and reads the peak of each phase. The loop that makes them goes on until `done`.

    It is the hook nearest to the engine, so the work of the others is in no phase's time.
    """

    def __init__(
        self, device: Device, length: TrialLength, hooks: Sequence[Hooks] = (), micro_steps_left_out: int = 0
    ) -> None:
        """The time of the micro steps that each update leaves out is extrapolated from the others."""
        self.done = False
        self.phase: Phase = "start_up"
        self.applied_updates = 0
        # Gives the share of a full update's tokens that the one just ended had. Its time is scaled to a full one's.
        self.share_of_tokens: Callable[[], float] = lambda: 1.0
        self._device = device
        self._length = length
        self._hooks = list(hooks)
        self._left_out = micro_steps_left_out
        self._engine: DeepSpeedEngine = None
        self._rehearsals: list[Rehearsal] = []
        # So far:
        self._peaks: dict[Phase, int] = {}
        self._skipped_updates = 0
        self._losses: list[float | None] = []
        self._update_seconds: list[float] = []
        self._phase_seconds: defaultdict[Phase, float] = defaultdict(float)
        self._step_seconds: defaultdict[str, float] = defaultdict(float)
        self._training_seconds = 0.0
        self._timed_seconds = 0.0
        # In the update under way:
        self._update_started = 0.0
        self._micro_steps: list[_MicroStep] = []
        self._micro_losses: list[torch.Tensor] = []
        # The calls under way, each with its first stamp. Checkpointing can put a forward pass inside a backward pass.
        self._open_calls: list[tuple[Phase, Any]] = []
        self._is_boundary = False

    def rehearse(self, phase: Phase, call: Callable[[], object]) -> None:
        """Has `call` run once after the warm-up, where it counts for the peak and not for the speed."""
        self._rehearsals.append((phase, call))

    def attach(self, engine: DeepSpeedEngine, *hooks: Hooks) -> None:
        """Begins to observe the engine. `hooks` are the workload's own, and come after the rank's."""
        self._hooks += hooks
        attach_hooks(engine, [*self._hooks, self])

    @contextlib.contextmanager
    def uncounted_memory(self) -> Iterator[None]:
        """Lets some updates of the warm-up run without the limit, and forgets their peaks."""
        peaks = dict(self._peaks)
        self._device.lift_limit()
        yield
        gc.collect()
        self._device.restore_limit()
        self._peaks = peaks

    def conclude(self, error: Exception | None = None) -> Observation:
        """Gives all that the observer and its hooks have found. It raises no error of theirs."""
        findings: Config = {}
        for hook in self._hooks:
            try:
                findings |= hook.findings(has_failed=error is not None)
            except Exception as problem:
                error = error or problem
        with contextlib.suppress(RuntimeError):  # after a CUDA error, the device answers nothing more
            findings |= self.findings(has_failed=error is not None) | self._device.memory_report()
        return Observation(findings, error, self.phase)

    # As a hook

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        gc.collect()  # stage 3's shard of a head that was then tied lives on in a cycle, until this happens by chance
        self._read_peak()
        if self._length.gathers_weights:
            self.rehearse("save", lambda: gather_for_saving(engine))
        self._begin_update()

    def before_forward(self, args: tuple[Any, ...], kwargs: Config) -> None:
        if torch.is_grad_enabled():
            self._begin_call("forward")
        else:
            self._begin_phase("evaluate")

    def after_forward(self) -> None:
        if torch.is_grad_enabled():
            self._end_call()
        else:
            self._read_peak()

    def before_backward(self, loss: torch.Tensor) -> None:
        self._micro_losses.append(loss.detach())
        self._begin_call("backward")

    def after_backward(self) -> None:
        self._end_call()

    def before_step(self) -> None:
        engine = self._engine
        self._is_boundary = engine.is_gradient_accumulation_boundary() or not counts_micro_steps(engine)
        self._begin_call("update")

    def after_step(self) -> None:
        self._end_call()
        if self._is_boundary:
            self._end_update()

    def findings(self, has_failed: bool) -> Config:
        self._read_peak()
        timed_updates = len(self._update_seconds)
        return {
            "update_seconds": self._update_seconds,
            "phase_seconds": {phase: seconds / timed_updates for phase, seconds in self._phase_seconds.items()},
            "step_seconds": {kind: seconds / timed_updates for kind, seconds in self._step_seconds.items()},
            "training_seconds": self._training_seconds,
            "losses": self._losses,
            "phase_peak_bytes": self._peaks,
        }

    # Calls

    def _begin_phase(self, phase: Phase) -> None:
        self.phase = phase
        for hook in self._hooks:
            hook.on_phase(phase)

    def _begin_call(self, phase: Phase) -> None:
        self._begin_phase(phase)
        self._open_calls.append((phase, self._device.stamp()))

    def _end_call(self) -> None:
        phase, start = self._open_calls.pop()
        if self._begins_a_micro_step(phase):
            self._micro_steps.append([])
        self._micro_steps[-1].append(_Span(phase, start, self._device.stamp()))
        self._read_peak()

    def _begins_a_micro_step(self, phase: Phase) -> bool:
        """Accelerate calls step only at the boundary, so it is a forward pass that begins a micro step."""
        if not self._micro_steps:
            return True
        previous_call = self._micro_steps[-1][-1]
        return phase == "forward" and previous_call.phase != "forward"

    def _read_peak(self) -> None:
        self._peaks[self.phase] = max(self._peaks.get(self.phase, 0), self._device.take_peak())

    # Updates

    @property
    def _is_warming_up(self) -> bool:
        return self.applied_updates < self._length.warm_up

    def _begin_update(self) -> None:
        self._micro_steps = []
        self._micro_losses = []
        self._device.synchronize()
        self._update_started = time.perf_counter()

    def _end_update(self) -> None:
        was_applied = self._engine.was_step_applied()
        self._device.synchronize()
        own_seconds = time.perf_counter() - self._update_started
        # Every rank gets the same figures, and so they all stop after the same update.
        seconds, micro_step_seconds = self._device.highest([own_seconds, self._ordinary_seconds()])
        self._training_seconds += seconds
        share = self.share_of_tokens()
        if was_applied:
            self._note_loss()
            if not self._is_warming_up:
                self._time_update(seconds, micro_step_seconds, share)
            self._count_applied_update()
        else:
            self._count_skipped_update()
        self._begin_update()

    def _note_loss(self) -> None:
        if not self._micro_losses:  # a script may call backward on the loss itself
            return
        loss = sum(float(loss) for loss in self._micro_losses) / len(self._micro_losses)
        self._losses.append(loss if math.isfinite(loss) else None)

    def _count_applied_update(self) -> None:
        self.applied_updates += 1
        if self.applied_updates == self._length.warm_up:
            self._end_warm_up()
        if not self._is_warming_up:
            is_enough = self._length.is_enough(self._update_seconds, self._timed_seconds)
            self.done = is_enough or self._length.is_too_slow(self._update_seconds)

    def _count_skipped_update(self) -> None:
        self._skipped_updates += 1
        if self._skipped_updates > _MAX_SKIPPED_UPDATES:
            raise RuntimeError(f"{self._skipped_updates} updates were skipped because the gradients overflowed")

    def _end_warm_up(self) -> None:
        of_the_hooks = [rehearsal for hook in self._hooks for rehearsal in hook.rehearsals()]
        for phase, call in [*self._rehearsals, *of_the_hooks]:
            self._begin_phase(phase)
            call()
            self._read_peak()
        self._device.end_warm_up()

    # Times

    def _ordinary_steps(self) -> list[_MicroStep]:
        """Gives the micro steps between the first, which accumulates nothing, and the boundary step."""
        return self._micro_steps[1:-1] or self._micro_steps[:-1]

    def _ordinary_seconds(self) -> float:
        steps = self._ordinary_steps()
        if not steps:
            return 0.0
        return self._device.seconds_between(steps[0][0].start, steps[-1][-1].end) / len(steps)

    def _time_update(self, seconds: float, micro_step_seconds: float, share: float) -> None:
        self._timed_seconds += seconds
        self._update_seconds.append((seconds + self._left_out * micro_step_seconds) / share)

        self._add_phase_seconds(self._micro_steps, weight=1)
        ordinary = self._ordinary_steps()
        if ordinary:  # they stand for those that were left out, too
            self._add_phase_seconds(ordinary, weight=self._left_out / len(ordinary))

        boundary_step = self._micro_steps[-1]
        update = boundary_step[-1]
        self._step_seconds["micro_step"] += micro_step_seconds
        self._step_seconds["boundary_step"] += self._device.seconds_between(boundary_step[0].start, update.start)
        self._step_seconds["update"] += self._device.seconds_between(update.start, update.end)

    def _add_phase_seconds(self, steps: list[_MicroStep], weight: float) -> None:
        for step in steps:
            for span in step:
                self._phase_seconds[span.phase] += weight * self._device.seconds_between(span.start, span.end)
