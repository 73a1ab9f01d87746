"""Measures an engine from the outside, so that any training loop can be observed."""

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from autotune.spec.data import Config, Phase
from autotune.spec.trial import Schedule
from autotune.training.device import Device
from autotune.training.engine import gather_for_saving

_MOST_SKIPPED_UPDATES = 30


class Observer:
    """Wraps an engine's forward, backward and step. The loop that drives them goes on until `done`."""

    def __init__(
        self, device: Device, schedule: Schedule, on_phase: Callable[[Phase], None], accumulation: int = 1
    ) -> None:
        """Updates of fewer micro steps than `accumulation` are extrapolated to that many."""
        self._accumulation = accumulation
        self.done = False
        self.phase: Phase = "start_up"
        self._device = device
        self._schedule = schedule
        self._on_phase = on_phase
        self._peaks: dict[Phase, int] = {}
        self._applied = self._skipped = 0
        self._losses: list[float | None] = []
        self._update_seconds: list[float] = []
        self._phase_seconds: defaultdict[Phase, float] = defaultdict(float)
        self._step_seconds: Counter[str] = Counter()
        self._training_seconds = self._timed_seconds = 0.0
        # Of the update under way:
        self._started = 0.0
        self._spans: list[tuple[Phase, Any, Any]] = []
        self._micro_losses: list[Any] = []

    def attach(self, engine: Any) -> None:
        self._engine = engine
        self._read_peak()
        backward, step = self._watched("backward", engine.backward), self._watched("update", engine.step)

        def observed_backward(loss: Any, *args: Any, **kwargs: Any) -> Any:
            self._micro_losses.append(loss.detach())
            return backward(loss, *args, **kwargs)

        def observed_step(*args: Any, **kwargs: Any) -> None:
            is_boundary = engine.is_gradient_accumulation_boundary()
            step(*args, **kwargs)
            if is_boundary:
                self._end_update(engine.was_step_applied())

        engine.forward = self._watched("forward", engine.forward)
        engine.backward, engine.step = observed_backward, observed_step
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
        return self._applied < self._schedule.warm_up

    def _watched(self, phase: Phase, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.phase = phase
            self._on_phase(phase)
            start = self._device.stamp()
            result = call(*args, **kwargs)
            self._spans.append((phase, start, self._device.stamp()))
            self._read_peak()
            return result

        return watched

    def _read_peak(self) -> None:
        self._peaks[self.phase] = max(self._peaks.get(self.phase, 0), self._device.take_peak())

    def _begin_update(self) -> None:
        self._spans, self._micro_losses = [], []
        self._device.synchronize()
        self._started = time.perf_counter()

    def _end_update(self, applied: bool) -> None:
        self._device.synchronize()
        # Every rank gets the same figures, and so they all stop after the same update.
        seconds, micro_step = self._device.highest([time.perf_counter() - self._started, self._ordinary_seconds()])
        self._training_seconds += seconds
        if applied:
            self._count_update(seconds, micro_step)
        else:
            self._skipped += 1
            if self._skipped > _MOST_SKIPPED_UPDATES:
                raise RuntimeError(f"{self._skipped} updates were skipped because the gradients overflowed")
        self._begin_update()

    def _ordinary(self) -> list[tuple[Phase, Any, Any]]:
        """The spans of the micro steps between the first, which accumulates nothing, and the boundary step."""
        return self._spans[3:-3] or self._spans[:-3]

    def _ordinary_seconds(self) -> float:
        spans = self._ordinary()
        return self._device.seconds_between(spans[0][1], spans[-1][2]) * 3 / len(spans) if spans else 0.0

    def _count_update(self, seconds: float, micro_step: float) -> None:
        loss = sum(float(loss) for loss in self._micro_losses) / len(self._micro_losses)
        self._losses.append(loss if math.isfinite(loss) else None)
        if not self._warming_up:
            self._time_update(seconds, micro_step)
        self._applied += 1
        if self._applied == self._schedule.warm_up:
            if self._schedule.gathers_weights:
                self._watched("save", gather_for_saving)(self._engine)
            self._device.end_warm_up()
        schedule, timed = self._schedule, self._update_seconds
        self.done = not self._warming_up and (
            schedule.is_enough(timed, self._timed_seconds) or schedule.is_too_slow(timed)
        )

    def _time_update(self, seconds: float, micro_step: float) -> None:
        left_out = max(0, self._accumulation - len(self._micro_losses))
        self._timed_seconds += seconds
        self._update_seconds.append(seconds + left_out * micro_step)
        between = self._device.seconds_between
        for spans, times in ((self._spans, 1), (self._ordinary(), 3 * left_out / max(1, len(self._ordinary())))):
            for phase, start, end in spans:
                self._phase_seconds[phase] += times * between(start, end)
        forward, backward, update = self._spans[-3:]
        self._step_seconds.update(
            {
                "micro_step": micro_step,
                "boundary_step": between(forward[1], backward[2]),
                "update": between(*update[1:]),
            }
        )
