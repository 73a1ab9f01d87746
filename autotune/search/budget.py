"""When a run must end: its deadline, its number of trials, or a signal."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

from autotune.spec.signals import stop_signals
from autotune.spec.stop import TIME_UP, StopCause, StopReason

_SECONDS_TO_WIND_UP = 3  # to stop the ranks and to write the answer
_MAX_SHARE_TO_WIND_UP = 0.1  # of a very short deadline
_SECONDS_TO_OBEY = 5  # after a stop, for trials to end and for what is left to be recorded


class Stopped(Exception):
    """The deadline has passed, or the run was interrupted."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason.text)
        self.reason = reason


class Budget:
    """The trials and the time that a run may spend, and the signal that asked it to stop, if one has."""

    def __init__(
        self,
        trials: int | None,
        seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
        started: float | None = None,
    ) -> None:
        """`started` is the clock's reading when the command began, if that was before now."""
        self.trials = trials
        self.seconds = seconds
        self.signal: signal.Signals | None = None
        self._clock = clock
        self._started = clock() if started is None else started
        self._overdue_at = math.inf

    @property
    def is_open_ended(self) -> bool:
        """Whether the user set no limit, so that the search must decide itself when to stop."""
        return not self.trials and not self.seconds

    @property
    def elapsed(self) -> float:
        """The seconds since the run began."""
        return self._clock() - self._started

    @property
    def seconds_left(self) -> float:
        """The seconds in which work may still go on."""
        if self.seconds is None:
            return math.inf
        winding_up = min(_SECONDS_TO_WIND_UP, _MAX_SHARE_TO_WIND_UP * self.seconds)
        return self.seconds - winding_up - self.elapsed

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the run must end now, or None if it may go on."""
        if self.signal:
            return StopReason.of(StopCause.INTERRUPTED, f"it was interrupted by {self.signal.name}")
        return TIME_UP if self.seconds_left <= 0 else None

    def check(self) -> None:
        """Raises `Stopped` if the run must end now."""
        reason = self.stop_reason
        if reason:
            raise Stopped(reason)

    def is_overdue(self) -> bool:
        """Tells whether winding up has taken too long. That is counted from the first call after the stop."""
        if self.stop_reason:
            self._overdue_at = min(self._overdue_at, time.monotonic() + _SECONDS_TO_OBEY)
        return time.monotonic() > self._overdue_at

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The stop signals only set a flag, so they cannot strike while a record is half saved."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note(number: int, _: object) -> None:
            self.signal = signal.Signals(number)

        before = {number: signal.signal(number, note) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
