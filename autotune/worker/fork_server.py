"""A helper that imports torch once and forks a process per task. It kills them all when its owner goes.

An import cannot be undone. So a child imports and serves, and if it imported too much, another takes its place.
"""

import os
import shutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from autotune.worker import processes, task
from autotune.worker.preloading import Preload, import_for_forks

_REAP_SECONDS = 0.02  # the longest that the end of a task goes unnoticed
_TOO_FAR = 100  # a server that imported too much exits with this, plus the number of modules that were safe


class Start(NamedTuple):
    """The owner sends this to have one task started. Paths go as text, for Pythons pickle them differently."""

    request: str
    log: str
    environment: dict[str, str]
    fresh: bool  # gets an interpreter of its own, whatever was preloaded


def main() -> None:
    """Serves the owner until it goes, and then leaves no process and no scratch file behind."""
    connection = processes.helper_connection()
    scratch, preload = connection.recv()  # as plain data

    def leave(*_: object) -> NoReturn:
        processes.kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    processes.die_with_parent(signal.SIGTERM)
    processes.adopt_orphans()
    try:
        if preload:
            _supervise(connection, Preload(*preload))
        else:
            _serve(connection, always_fresh=True)
    except (EOFError, ConnectionError):  # the owner has gone
        pass
    except Exception:
        traceback.print_exc()
    finally:
        leave()


def _supervise(connection: Connection, preload: Preload) -> None:
    """Has a child serve with as many of the modules as are safe. Both return from here when their work is over."""
    while pid := os.fork():
        exit_code = _exit_code_of(pid)
        if exit_code < 0:
            _die_by(signal.Signals(-exit_code))
        if exit_code < _TOO_FAR:
            return
        preload = preload._replace(modules=preload.modules[: exit_code - _TOO_FAR])
    processes.die_with_parent(signal.SIGTERM)
    processes.adopt_orphans()
    safe_modules = import_for_forks(preload)
    if safe_modules < len(preload.modules):
        os._exit(_TOO_FAR + safe_modules)  # which also gives back whatever it holds of a GPU
    _serve(connection, always_fresh=False)


def _exit_code_of(pid: int) -> int:
    _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


def _die_by(number: signal.Signals) -> None:
    """Ends as the child did, so that the owner learns how. The logs stay, for it to read."""
    processes.kill_descendants()
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _serve(connection: Connection, always_fresh: bool) -> None:
    """Starts tasks. For each it sends (request, pid, None) as it starts, and (request, pid, exit code) as it ends."""
    running: dict[int, str] = {}  # the request of each pid
    while True:
        if connection.poll(_REAP_SECONDS if running else None):
            start = Start(*connection.recv())
            pid = os.fork()
            if pid == 0:
                connection.close()
                _become_task(start, always_fresh or start.fresh)
            running[pid] = start.request
            connection.send((start.request, pid, None))
        _reap(connection, running)


def _reap(connection: Connection, running: dict[int, str]) -> None:
    while running:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return
        if pid not in running:  # an orphan that we adopted
            continue
        connection.send((running.pop(pid), pid, os.waitstatus_to_exitcode(status)))
        if not running:
            processes.kill_descendants()  # what the tasks left behind, such as a compiler


def _become_task(start: Start, fresh: bool) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        processes.die_with_parent(signal.SIGKILL)
        log = os.open(start.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(start.environment)
        if fresh:
            os.execv(sys.executable, processes.python_command(task.__name__, start.request))
        task.perform(Path(start.request))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
