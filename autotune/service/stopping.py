"""Turns the stop signals into an event, so that they cannot strike while something is half saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from autotune.spec.signals import stop_signals


@contextlib.contextmanager
def stopped_by_signals() -> Iterator[threading.Event]:
    """Gives an event that any of the stop signals sets."""
    stop = threading.Event()

    def note(*_: object) -> None:
        # From a thread, because the signal may come while this one holds the event's lock.
        threading.Thread(target=stop.set).start()

    before = {number: signal.signal(number, note) for number in stop_signals()}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
