"""Stops waiting for a call that cannot itself be stopped."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Answer = TypeVar("Answer")

_POLL_SECONDS = 0.1
# Even with no time at all, a run answers from its records and a sweep writes its summary. Both need their inputs.
_MIN_SECONDS_TO_READ = 5.0


class GaveUp(Exception):
    """A call had not returned by the time that its caller had to stop waiting."""


def wait_for(call: Callable[[], Answer], must_give_up: Callable[[], bool]) -> Answer:
    """Gives what `call` gives, or raises `GaveUp`. The call then goes on unheeded, so it must write no file.

    A library's own timeouts do not do: they cover neither a slow file system, nor DNS, nor an answer that trickles in.
    """
    answer: Future[Answer] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)  # an executor's thread would keep the process from ending
    thread.start()
    while True:
        thread.join(_POLL_SECONDS)
        if answer.done():
            return answer.result()
        if must_give_up():
            raise GaveUp


def read_within(seconds: float, read: Callable[[], Answer]) -> Answer:
    """Gives the inputs that `read` gives, or raises `GaveUp` after `seconds`."""
    until = time.monotonic() + max(seconds, _MIN_SECONDS_TO_READ)
    return wait_for(read, must_give_up=lambda: time.monotonic() > until)
