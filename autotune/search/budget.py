"""When a run must end: its deadline, its number of trials, or a signal."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

_SECONDS_TO_WIND_UP = 3


class Stopped(Exception):
    """The deadline has passed, or the run was interrupted."""


class Budget:
    def __init__(self, trials: int | None, seconds: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.trials = trials
        self.seconds = seconds
        self.signal: signal.Signals | None = None
        self._clock = clock
        self._started = clock()

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    @property
    def seconds_left(self) -> float:
        return (
            math.inf
            if self.seconds is None
            else self.seconds - min(_SECONDS_TO_WIND_UP, self.seconds / 10) - self.elapsed
        )

    def check(self) -> None:
        if self.signal:
            raise Stopped(f"it was interrupted by {self.signal.name}")
        if self.seconds_left <= 0:
            raise Stopped("the time was up")

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM only set a flag, so they cannot strike while a record is half saved."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note(number: int, _: object) -> None:
            self.signal = signal.Signals(number)

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
