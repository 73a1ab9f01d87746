"""A helper that imports torch once and forks a process per task. It kills them all when its owner goes."""

import gc
import importlib
import os
import shutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from autotune.launch import processes, task

_REAP_SECONDS = 0.02


class Start(NamedTuple):
    request: Path
    log: Path
    environment: dict[str, str]
    fresh: bool  # gets an interpreter of its own, whatever was preloaded


def main() -> None:
    connection = processes.helper_connection()
    scratch, preload = connection.recv()

    def leave(*_: object) -> NoReturn:
        processes.kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    processes.die_with_parent(signal.SIGTERM)
    processes.adopt_orphans()
    try:
        if preload:
            gc.disable()
            importlib.import_module(preload)
            gc.freeze()  # or every child's collector would walk, and so copy, all of these objects
            gc.enable()
        _serve(connection, fresh=not preload)
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        leave()


def _serve(connection: Connection, fresh: bool) -> None:
    running: dict[int, Path] = {}
    while True:
        if connection.poll(_REAP_SECONDS if running else None):
            start = Start(*connection.recv())
            if (pid := os.fork()) == 0:
                connection.close()
                _become_task(start, fresh or start.fresh)
            running[pid] = start.request
            connection.send((start.request, pid, None))
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if request := running.pop(ended[0], None):
                connection.send((request, ended[0], os.waitstatus_to_exitcode(ended[1])))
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
            os.execv(sys.executable, processes.python_command(task.__name__, str(start.request)))
        task.perform(start.request)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
