"""Making sure that no process outlives its run."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from autotune.worker import boot

# Options of Linux's prctl(2).
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_MAX_SECONDS_TO_STOP = 15  # for a helper to clean up, which may mean stopping Ray


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent(by: signal.Signals) -> None:
    """Has the kernel send this process a signal when its parent dies."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, by)


def adopt_orphans() -> None:
    """Keeps every process that this one starts among its descendants, even when the one between them dies."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int | None = None) -> list[psutil.Process]:
    """Kills all descendants of a process, by default of this one, and gives them."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return descendants


def kill_all_descendants() -> None:
    """Kills this process's descendants until none is left, also those that were started meanwhile."""
    while killed := kill_descendants():
        psutil.wait_procs(killed, timeout=1)


def kill_tree(pid: int) -> None:
    """Kills a process and all of its descendants."""
    kill_descendants(pid)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def start_helper(
    module: str, environment: Mapping[str, str], log: Path, python: str | None = None
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Runs a module that talks over `helper_connection`, in a session of its own so that Ctrl-C stays ours."""
    ours, theirs = socket.socketpair()
    with theirs, log.open("ab") as output:
        process = subprocess.Popen(
            python_command(module, str(theirs.fileno()), python=python),
            env={**environment, **boot.lending()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, Connection(ours.detach())


def helper_connection() -> Connection:
    """Gives a helper its end of the connection that `start_helper` made."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def stop_helper(process: subprocess.Popen[bytes], connection: Connection) -> None:
    """Closes a helper's connection, at which it cleans up and exits. The same happens when we are killed."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)  # unlike close, this wakes a thread that is reading
    try:
        process.wait(timeout=_MAX_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        kill_tree(process.pid)
        process.wait()


def python_command(module: str, *arguments: str, python: str | None = None) -> list[str]:
    """Gives the command that runs a module of ours in an interpreter, by default in this one."""
    return [python or sys.executable, "-u", boot.__file__, module, *arguments]


def with_our_package(environment: Mapping[str, str]) -> dict[str, str]:
    """Lets the processes that Ray starts import this very package, also from a checkout that is not installed."""
    root = Path(__file__).parents[2]
    if root.name in ("site-packages", "dist-packages"):
        return dict(environment)
    given = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    distinct_paths = dict.fromkeys([str(root), *given])
    return {**environment, "PYTHONPATH": os.pathsep.join(distinct_paths)}
