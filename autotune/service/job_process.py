"""Runs one job in a process of its own, so that no job can take its sweep or the service down with it."""

import contextlib
import errno
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from autotune.launch import processes
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, RunFailed, is_full_disk
from autotune.spec.inputs import Inputs
from autotune.spec.outcome import Outcome
from autotune.spec.transport import unpack_job
from autotune.store.run_folder import RunFolder

_MOST_FRUITLESS_STARTS = 5
_POLL_SECONDS = 0.1
_SECONDS_TO_STOP = 20.0
_NO_TIME = 1e-6
_BAD_INPUT, _FAILED, _DISK_IS_FULL = (
    2,
    4,
    28,
)  # exit statuses. With the first two, the process's last line is the reason


@dataclass(frozen=True)
class Ended:
    outcome: Outcome | None
    error: str | None = None  # where there is no outcome
    is_bad_input: bool = False


def run_job(
    content: Config, folder: Path, log: Path, stop: threading.Event, deadline: float = math.inf, echo: bool = False
) -> Ended:
    """A process that is killed is started again, and resumes. By `deadline`, in Unix time, it holds no device."""

    def start(seconds: float, stop: threading.Event, deadline: float) -> tuple[int, str]:
        limit = {"time": f"{seconds:f}s"} if math.isfinite(seconds) else {}
        status, said = _run_once(content | limit | {"out": str(folder)}, log, stop, deadline, echo)
        if status == _DISK_IS_FULL:  # the job is not to blame, and can go on later
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
        return status, said

    fruitless = 0
    while not stop.is_set() and (left := deadline - time.time()) > 0:
        before = _records_in(folder)
        # Stopping the ranks and writing the answer must fit in too.
        status, said = start(left - min(_SECONDS_TO_STOP, left / 10), stop, deadline)
        if status in (_BAD_INPUT, _FAILED):
            return Ended(None, said, status == _BAD_INPUT)
        if status == 0 and ((outcome := RunFolder(folder).outcome()).status != "interrupted" or stop.is_set()):
            return Ended(outcome)
        fruitless = 1 + fruitless * (_records_in(folder) == before)
        if fruitless == _MOST_FRUITLESS_STARTS:
            return Ended(None, f"Its process died {fruitless} times without finishing a trial. See {log}")
    if stop.is_set():
        return Ended(None, "it was stopped")
    # With no time at all, a run takes no device and answers from its records.
    if _records_in(folder) and start(_NO_TIME, threading.Event(), math.inf)[0] == 0:
        return Ended(RunFolder(folder).outcome())
    return Ended(None, "the time was up")


def _records_in(folder: Path) -> int:
    return len(list(folder.glob("trials/*/record.json")))


def _run_once(content: Config, log: Path, stop: threading.Event, deadline: float, echo: bool) -> tuple[int, str]:
    with (
        tempfile.TemporaryFile() as job,
        tempfile.TemporaryFile() as said,
        log.open("ab") as output,
        log.open("rb") as written,
    ):
        job.write(json.dumps(content).encode())
        job.seek(0)
        written.seek(0, os.SEEK_END)
        command = processes.python_command(__name__, str(os.getpid()))
        environment = processes.with_our_package(os.environ)
        with subprocess.Popen(
            command, stdin=job, stdout=said, stderr=output, env=environment, start_new_session=True
        ) as process:
            try:
                _wait(process, stop, deadline, written if echo else None)
            finally:
                process.kill()
        said.seek(0)
        return process.returncode, said.read().decode(errors="replace").strip().rpartition("\n")[2]


def _wait(process: subprocess.Popen[bytes], stop: threading.Event, deadline: float, echoed: IO[bytes] | None) -> None:
    has_warned = False
    while process.returncode is None and time.time() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if echoed:
            print(echoed.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)
        if stop.is_set() and not has_warned:
            process.terminate()
            has_warned, deadline = True, min(deadline, time.time() + _SECONDS_TO_STOP)


def _main() -> int:
    processes.die_with_parent(signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        return 1
    from autotune.api.run import Run
    from autotune.report.progress import Progress

    try:
        Run(Inputs.read(unpack_job(json.load(sys.stdin))), Progress()).execute()
    except (BadInput, RunFailed, OSError) as error:
        if is_full_disk(error):
            return _DISK_IS_FULL
        print(" ".join(str(error).split()))
        return _BAD_INPUT if isinstance(error, BadInput) else _FAILED
    return 0


if __name__ == "__main__":
    sys.exit(_main())
