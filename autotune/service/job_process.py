"""Runs one job in a process of its own, so that no job can take its sweep or the service down with it."""

import contextlib
import enum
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
from typing import IO, NamedTuple

from autotune.inputs.inputs import Inputs
from autotune.inputs.transport import unpack_job
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, RunFailed, is_full_disk
from autotune.spec.outcome import Outcome
from autotune.spec.stop import TIME_UP, StopCause
from autotune.store.run_folder import RunFolder
from autotune.worker import processes

_MAX_FRUITLESS_STARTS = 5  # in a row; a job that dies so often without a trial will never finish
_POLL_SECONDS = 0.1
_SECONDS_TO_STOP = 20.0  # to stop the ranks and to write the answer
_MAX_SHARE_TO_STOP = 0.1  # of a short deadline
_NO_TIME = 1e-6  # with this, a run takes no device and answers from its records


class ExitStatus(enum.IntEnum):
    """How a job's process ends by itself. With any other status it was killed."""

    ANSWERED = 0
    BAD_INPUT = 2
    FAILED = 4
    DISK_IS_FULL = errno.ENOSPC


class Exit(NamedTuple):
    """How one start of a job's process ended."""

    status: int
    last_line: str  # the reason, after BAD_INPUT or FAILED


@dataclass(frozen=True)
class Ended:
    """How a job ended: with an outcome, or else with an error."""

    outcome: Outcome | None
    error: str | None = None
    is_bad_input: bool = False
    cause: StopCause = StopCause.ERROR  # of the error


def run_job(
    content: Config, folder: Path, log: Path, stop: threading.Event, deadline: float = math.inf, echo: bool = False
) -> Ended:
    """Runs a job. A process that is killed is started again, and resumes. By `deadline`, it holds no device."""

    def start(seconds: float, stop: threading.Event, deadline: float) -> Exit:
        keys = {"out": str(folder)}
        if math.isfinite(seconds):
            keys["time"] = f"{seconds:f}s"
        ended = _run_once(content | keys, log, stop, deadline, echo)
        if ended.status == ExitStatus.DISK_IS_FULL:  # the job is not to blame, and can go on later
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
        return ended

    fruitless = 0
    while not stop.is_set() and (left := deadline - time.time()) > 0:
        records_before = _records_in(folder)
        status, last_line = start(left - min(_SECONDS_TO_STOP, _MAX_SHARE_TO_STOP * left), stop, deadline)
        if status in (ExitStatus.BAD_INPUT, ExitStatus.FAILED):
            return Ended(None, last_line, is_bad_input=status == ExitStatus.BAD_INPUT)
        if status == ExitStatus.ANSWERED:
            outcome = RunFolder(folder).outcome()
            if outcome.status != "interrupted" or stop.is_set():  # else the signal was not ours
                return Ended(outcome)
        if _records_in(folder) != records_before:
            fruitless = 0
        fruitless += 1
        if fruitless == _MAX_FRUITLESS_STARTS:
            return Ended(None, f"Its process died {fruitless} times without finishing a trial. See {log}")
    if stop.is_set():
        return Ended(None, "it was stopped", cause=StopCause.INTERRUPTED)
    if _records_in(folder) and start(_NO_TIME, threading.Event(), math.inf).status == ExitStatus.ANSWERED:
        return Ended(RunFolder(folder).outcome())
    return Ended(None, TIME_UP.text, cause=StopCause.TIME_UP)


def _records_in(folder: Path) -> int:
    return len(list(folder.glob("trials/*/record.json")))


def _run_once(content: Config, log: Path, stop: threading.Event, deadline: float, echo: bool) -> Exit:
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
        with subprocess.Popen(command, stdin=job, stdout=said, stderr=output, start_new_session=True) as process:
            try:
                _wait(process, stop, deadline, written if echo else None)
            finally:
                process.kill()
        said.seek(0)
        return Exit(process.returncode, said.read().decode(errors="replace").strip().rpartition("\n")[2])


def _wait(process: subprocess.Popen[bytes], stop: threading.Event, deadline: float, echoed: IO[bytes] | None) -> None:
    has_warned = False
    while process.returncode is None and time.time() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if echoed:
            print(echoed.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)
        if stop.is_set() and not has_warned:
            process.terminate()
            has_warned = True
            deadline = min(deadline, time.time() + _SECONDS_TO_STOP)


def _main() -> int:
    processes.die_with_parent(signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):  # the parent died before the line above
        return 1
    from autotune.report.progress import Progress
    from autotune.tuning.run import Run

    try:
        Run(Inputs.read(unpack_job(json.load(sys.stdin))), Progress()).execute()
    except (BadInput, RunFailed, OSError) as error:
        if is_full_disk(error):
            return ExitStatus.DISK_IS_FULL
        print(" ".join(str(error).split()))
        return ExitStatus.BAD_INPUT if isinstance(error, BadInput) else ExitStatus.FAILED
    return ExitStatus.ANSWERED


if __name__ == "__main__":
    sys.exit(_main())
