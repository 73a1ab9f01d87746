"""Measures an engine from the outside, so that any training loop can be observed."""

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autotune.spec.data import Config, Phase
from autotune.spec.trial import TrialLength
from autotune.training.device import Device
from autotune.training.engine import gather_for_saving

_MOST_SKIPPED_UPDATES = 30


class _Span(NamedTuple):
    phase: Phase
    start: Any
    end: Any


class Observer:
    """Wraps an engine's forward, backward and step. The loop that drives them goes on until `done`."""

    def __init__(
        self, device: Device, length: TrialLength, on_phase: Callable[[Phase], None], left_out: int = 0
    ) -> None:
        """`left_out` is how many micro steps an update lacks, which are then extrapolated."""
        self.done = False
        self.phase: Phase = "start_up"
        self.applied = 0  # updates
        # Of a full update's tokens, the share that the one just ended had. Its time is scaled to a full one's.
        self.share_of_tokens: Callable[[], float] = lambda: 1.0
        self._left_out = left_out
        self._device = device
        self._length = length
        self._on_phase = on_phase
        self._rehearsals: list[tuple[Phase, Callable[[], object]]] = []
        self._peaks: dict[Phase, int] = {}
        self._skipped = 0
        self._losses: list[float | None] = []
        self._update_seconds: list[float] = []
        self._phase_seconds: defaultdict[Phase, float] = defaultdict(float)
        self._step_seconds: Counter[str] = Counter()
        self._training_seconds = self._timed_seconds = 0.0
        # Of the update under way:
        self._started = 0.0
        self._micro_steps: list[list[_Span]] = []
        self._micro_losses: list[Any] = []

    def rehearse(self, phase: Phase, call: Callable[[], object]) -> None:
        """Has `call` run once after the warm-up, where it counts for the peak and not for the speed."""
        self._rehearsals.append((phase, call))

    def attach(self, engine: Any) -> None:
        self._read_peak()
        forward, training_forward = self._watched("evaluate", engine.forward), self._timed("forward", engine.forward)
        backward, step = self._timed("backward", engine.backward), self._timed("update", engine.step)

        def observed_forward(*args: Any, **kwargs: Any) -> Any:
            return (training_forward if torch.is_grad_enabled() else forward)(*args, **kwargs)

        def observed_backward(loss: Any, *args: Any, **kwargs: Any) -> Any:
            self._micro_losses.append(loss.detach())
            return backward(loss, *args, **kwargs)

        def observed_step(*args: Any, **kwargs: Any) -> None:
            is_boundary = engine.is_gradient_accumulation_boundary() or not engine.managed_gradient_accumulation()
            step(*args, **kwargs)
            if is_boundary:
                self._end_update(engine.was_step_applied())

        engine.forward, engine.backward, engine.step = observed_forward, observed_backward, observed_step
        if self._length.gathers_weights:
            self.rehearse("save", lambda: gather_for_saving(engine))
        self._begin_update()

    def report(self) -> Config:
        """Fields of a `RankReport`."""
        self._read_peak()
        timed = len(self._update_seconds)
        return {
            "update_seconds": self._update_seconds,
            "phase_seconds": {phase: seconds / timed for phase, seconds in self._phase_seconds.items()},
            "step_seconds": {kind: seconds / timed for kind, seconds in self._step_seconds.items()},
            "training_seconds": self._training_seconds,
            "losses": self._losses,
            "phase_peak_bytes": self._peaks,
        }

    @property
    def _warming_up(self) -> bool:
        return self.applied < self._length.warm_up

    def _watched(self, phase: Phase, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.phase = phase
            self._on_phase(phase)
            result = call(*args, **kwargs)
            self._read_peak()
            return result

        return watched

    def _timed(self, phase: Phase, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = self._device.stamp()
            result = call(*args, **kwargs)
            # Accelerate calls step only at the boundary, so it is a forward pass that begins a micro step.
            steps = self._micro_steps
            if not steps or (phase == "forward" and steps[-1][-1].phase != "forward"):
                steps.append([])
            steps[-1].append(_Span(phase, start, self._device.stamp()))
            return result

        return self._watched(phase, timed)

    def _read_peak(self) -> None:
        self._peaks[self.phase] = max(self._peaks.get(self.phase, 0), self._device.take_peak())

    def _begin_update(self) -> None:
        self._micro_steps, self._micro_losses = [], []
        self._device.synchronize()
        self._started = time.perf_counter()

    def _end_update(self, applied: bool) -> None:
        self._device.synchronize()
        # Every rank gets the same figures, and so they all stop after the same update.
        seconds, micro_step = self._device.highest([time.perf_counter() - self._started, self._ordinary_seconds()])
        self._training_seconds += seconds
        share = self.share_of_tokens()
        if applied:
            self._count_update(seconds, micro_step, share)
        else:
            self._skipped += 1
            if self._skipped > _MOST_SKIPPED_UPDATES:
                raise RuntimeError(f"{self._skipped} updates were skipped because the gradients overflowed")
        self._begin_update()

    def _ordinary(self) -> list[list[_Span]]:
        """The micro steps between the first, which accumulates nothing, and the boundary step."""
        return self._micro_steps[1:-1] or self._micro_steps[:-1]

    def _ordinary_seconds(self) -> float:
        steps = self._ordinary()
        return self._device.seconds_between(steps[0][0].start, steps[-1][-1].end) / len(steps) if steps else 0.0

    def _count_update(self, seconds: float, micro_step: float, share: float) -> None:
        if self._micro_losses:  # a script may call backward on the loss itself
            loss = sum(float(loss) for loss in self._micro_losses) / len(self._micro_losses)
            self._losses.append(loss if math.isfinite(loss) else None)
        if not self._warming_up:
            self._time_update(seconds, micro_step, share)
        self.applied += 1
        if self.applied == self._length.warm_up:
            for phase, call in self._rehearsals:
                self._watched(phase, call)()
            self._device.end_warm_up()
        length, timed = self._length, self._update_seconds
        self.done = not self._warming_up and (length.is_enough(timed, self._timed_seconds) or length.is_too_slow(timed))

    def _time_update(self, seconds: float, micro_step: float, share: float) -> None:
        self._timed_seconds += seconds
        self._update_seconds.append((seconds + self._left_out * micro_step) / share)
        between, ordinary = self._device.seconds_between, self._ordinary()
        for steps, times in ((self._micro_steps, 1), (ordinary, self._left_out / max(1, len(ordinary)))):
            for span in (span for step in steps for span in step):
                self._phase_seconds[span.phase] += times * between(span.start, span.end)
        first, update = self._micro_steps[-1][0], self._micro_steps[-1][-1]
        self._step_seconds.update(
            {
                "micro_step": micro_step,
                "boundary_step": between(first.start, update.start),
                "update": between(update.start, update.end),
            }
        )
