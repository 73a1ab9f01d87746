"""Has a script wait in the middle of its work, and go on in a fork for each order."""

import os
import signal
import sys
import time
from multiprocessing.connection import Connection, Listener
from typing import NoReturn

from autotune.spec.dry_script import ScriptNews, ScriptOrder

_IDLE_SECONDS = 120
_IDLE_PREPARATIONS = 5  # the longer it took to prepare, the longer a process is worth keeping


class Fork:
    """A process that goes on with the script for one order, and answers it."""

    def __init__(self, connection: Connection, is_prepared: bool, order: ScriptOrder | None = None) -> None:
        self._began = time.monotonic()
        self._connection = connection
        self._send(ScriptNews(pid=os.getpid(), is_prepared=is_prepared))
        self.order = order or ScriptOrder.model_validate_json(connection.recv_bytes())

    def answer(self, news: ScriptNews) -> NoReturn:
        """Sends what was found, and ends the process."""
        try:
            sys.stdout.flush()
            self._send(news)
        finally:
            os._exit(0)

    def wait_again(self, address: str) -> "Fork":
        """Leaves this process waiting for later orders. It returns only in forks, at first for the same order."""
        try:
            listener = Listener(address)
        except OSError:  # another process has come this far with the same model
            return self
        if _fork() == 0:
            return Fork(self._connection, is_prepared=True, order=self.order)
        self._connection.close()
        seconds_to_prepare = time.monotonic() - self._began
        return _serve(listener, idle_seconds=round(max(_IDLE_SECONDS, _IDLE_PREPARATIONS * seconds_to_prepare)))

    def _send(self, news: ScriptNews) -> None:
        self._connection.send_bytes(news.model_dump_json().encode())


def wait_for_orders(address: str) -> Fork:
    """Waits for as long as the process lives, and returns in a fork for each order."""
    return _serve(Listener(address))


def _serve(listener: Listener, idle_seconds: int = 0) -> Fork:
    """A process that has prepared its data holds that in memory, so it ends after `idle_seconds` without an order."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while True:
        signal.alarm(idle_seconds)  # which a fork does not inherit
        connection = listener.accept()
        if _fork() == 0:
            return Fork(connection, is_prepared=idle_seconds > 0)
        connection.close()  # so that the tuner sees it when the fork dies


def _fork() -> int:
    """Forks, and has the system clear away the child once it has ended."""
    sys.stdout.flush()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    pid = os.fork()
    if pid == 0:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return pid
