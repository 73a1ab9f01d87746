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
from autotune.service.time_limit import GRACE_SECONDS, TimeLimit
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, RunFailed, is_full_disk
from autotune.spec.outcome import Outcome
from autotune.spec.stop import OUT_OF_TIME, TIME_UP, StopCause
from autotune.store.run_folder import RunFolder
from autotune.worker import processes

_MAX_FRUITLESS_STARTS = 5  # in a row; a job that dies so often without a trial will never finish
_POLL_SECONDS = 0.1
NO_TIME = 1e-6  # with this, a run takes no device and answers from its records
_SECONDS_TO_ANSWER_FROM_RECORDS = 60.0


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

    @property
    def ran_out_of_time(self) -> bool:
        """Whether the job would have gone on with more time."""
        causes = self.outcome.stop_causes if self.outcome else [self.cause]
        return any(cause in OUT_OF_TIME for cause in causes)


def run_job(
    content: Config,
    folder: Path,
    log: Path,
    stop: threading.Event,
    limit: TimeLimit | None = None,
    echo: bool = False,
    service_folder: Path | None = None,
) -> Ended:
    """Runs a job within its limit. A process that is killed is started again, and resumes with the time that is left.

    Once the time is up, one last start answers from the job's records. It takes no device.
    A service's job stores its progress, and takes turns with that service's estimates.
    """
    limit = limit or TimeLimit()
    fruitless = 0
    while not stop.is_set():
        is_last_start = limit.has_passed
        if is_last_start:
            limit = TimeLimit(time.time(), _SECONDS_TO_ANSWER_FROM_RECORDS)
        records_before = _records_in(folder)
        status, last_line = _run_once(content | {"out": str(folder)}, log, stop, limit, echo, service_folder)
        if status == ExitStatus.DISK_IS_FULL:  # the job is not to blame, and can go on later
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
        if status in (ExitStatus.BAD_INPUT, ExitStatus.FAILED):
            return Ended(None, last_line, is_bad_input=status == ExitStatus.BAD_INPUT)
        if status == ExitStatus.ANSWERED:
            outcome = RunFolder(folder).outcome()
            if outcome.status != "interrupted" or stop.is_set():  # else nobody asked for the job to end so
                return Ended(outcome)
        if stop.is_set():
            break
        has_something_to_tell = _records_in(folder) or RunFolder(folder).has_outcome()
        if is_last_start or (limit.has_passed and not has_something_to_tell):
            return Ended(None, TIME_UP.text, cause=StopCause.TIME_UP)
        if _records_in(folder) != records_before:
            fruitless = 0
        fruitless += 1
        if fruitless >= _MAX_FRUITLESS_STARTS and not limit.has_passed:
            return Ended(None, f"Its process died {fruitless} times without finishing a trial. See {log}")
    return Ended(None, "it was stopped", cause=StopCause.INTERRUPTED)


def _records_in(folder: Path) -> int:
    return len(list(folder.glob("trials/*/record.json")))


def _run_once(
    content: Config, log: Path, stop: threading.Event, limit: TimeLimit, echo: bool, service_folder: Path | None
) -> Exit:
    with (
        tempfile.TemporaryFile() as job,
        tempfile.TemporaryFile() as said,
        log.open("ab") as output,
        log.open("rb") as written,
    ):
        job.write(json.dumps(content).encode())
        job.seek(0)
        written.seek(0, os.SEEK_END)
        told_end = limit.ends_at if limit.is_told else math.inf
        command = processes.python_command(__name__, str(os.getpid()), str(told_end), str(service_folder or ""))
        # With a session and streams of its own, it is not touched by what happens to our terminal.
        with subprocess.Popen(command, stdin=job, stdout=said, stderr=output, start_new_session=True) as process:
            # In a thread, because the echo blocks for as long as its reader does not read.
            watcher = threading.Thread(target=_hold_to_limit, args=(process, stop, limit))
            try:
                watcher.start()
                _wait(watcher, written if echo else None)
            finally:
                process.kill()
        said.seek(0)
        return Exit(process.returncode, said.read().decode(errors="replace").strip().rpartition("\n")[2])


def _hold_to_limit(process: subprocess.Popen[bytes], stop: threading.Event, limit: TimeLimit) -> None:
    """Returns when the process has ended, by itself or by our signals."""
    while process.returncode is None and not stop.is_set() and time.time() < limit.terminate_at:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
    process.terminate()
    grace = limit.kill_at - time.time()
    if stop.is_set():
        grace = min(grace, GRACE_SECONDS)
    try:
        process.wait(grace)
    except subprocess.TimeoutExpired:
        process.kill()


def _wait(watcher: threading.Thread, echoed: IO[bytes] | None) -> None:
    while watcher.is_alive():
        watcher.join(_POLL_SECONDS)
        if echoed:
            print(echoed.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _execute(inputs: Inputs, ends_at: float, service_folder: str) -> None:
    from autotune.report.progress import Progress
    from autotune.service.job_progress import StoredProgress
    from autotune.service.turns import TakingTurns, Turns
    from autotune.tuning.run import Run

    if not service_folder:
        Run(inputs, Progress()).execute()
        return
    progress = StoredProgress(inputs.folder(), ends_at)
    turns = Turns(Path(service_folder))
    Run(inputs, progress, wrap_runner=lambda runner: TakingTurns(runner, turns, progress.trial_is_due)).execute()


def _main() -> int:
    processes.die_with_parent(signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):  # the parent died before the line above
        return 1
    ends_at, service_folder = float(sys.argv[2]), sys.argv[3]
    try:
        inputs = Inputs.read(unpack_job(json.load(sys.stdin)))
        if math.isfinite(ends_at):  # what starting and reading took is part of the job's time
            inputs = inputs.changed(time=max(NO_TIME, ends_at - time.time()))
        _execute(inputs, ends_at, service_folder)
    except (BadInput, RunFailed, OSError) as error:
        if is_full_disk(error):
            return ExitStatus.DISK_IS_FULL
        print(" ".join(str(error).split()))
        return ExitStatus.BAD_INPUT if isinstance(error, BadInput) else ExitStatus.FAILED
    return ExitStatus.ANSWERED


if __name__ == "__main__":
    sys.exit(_main())
