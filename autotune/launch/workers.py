"""Runs functions that need torch in other processes, started by a fork server."""

import contextlib
import itertools
import json
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic

from autotune.spec.errors import BadInput, BadKey, RunFailed, WorkerKilled
from autotune.worker import processes
from autotune.worker.call import Call, Reply, Request
from autotune.worker.preloading import Preload
from autotune.worker.task import answer_file

_CHECK_SECONDS = 0.05  # short enough that Ctrl-C seems to act at once


class Worker(Generic[Reply]):
    """A worker is the process that answers one call."""

    def __init__(self, call: Call[Any, Reply], request: Path, log: Path) -> None:
        self._call = call
        self.request = request
        self.log = log
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.ended = threading.Event()
        self._must_be_killed = False

    def kill(self) -> None:
        """Kills the process and its descendants: now, or as soon as its pid is known."""
        self._must_be_killed = True
        if self.pid and not self.ended.is_set():
            processes.kill_tree(self.pid)

    def answer(self, check: Callable[[], None] = lambda: None) -> Reply:
        """Waits for the function's value. `check` is called meanwhile, and may raise."""
        while not self.ended.wait(_CHECK_SECONDS):
            check()
        path = answer_file(self.request)
        answer = json.loads(path.read_bytes()) if path.exists() else {"error": self._last_words()}
        if "bad_key" in answer:
            raise BadKey(*answer["bad_key"])
        if "bad_input" in answer:
            raise BadInput(answer["bad_input"])
        if "error" in answer:
            error = WorkerKilled if self.exit_code == -signal.SIGKILL else RunFailed
            raise error(answer["error"])
        return self._call.read_reply(answer["value"])

    def update(self, pid: int | None, exit_code: int | None) -> None:
        """Takes in the fork server's news that the process has started or, with an exit code, has ended."""
        self.pid = pid
        self.exit_code = exit_code
        if exit_code is not None:
            self.ended.set()
        elif self._must_be_killed:
            self.kill()

    def _last_words(self) -> str:
        ending = f"a worker {describe_exit(self.exit_code)}"
        logged = self.log.read_text(errors="replace").strip() if self.log.exists() else ""
        if not logged:
            return ending
        return f"{ending}. Its last words: {logged.splitlines()[-1]}"


def describe_exit(code: int | None) -> str:
    """Says how a process ended, in words that follow its name."""
    if code is not None and -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


class Workers:
    """This is the handle on a fork server, which starts a worker for each call.

    With `preload`, workers are forked with its modules imported. Without, each gets a fresh interpreter. They
    run in the environment of the interpreter `python`, or else in the tuner's.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        preload: Preload | None,
        log: Path | None = None,
        python: str | None = None,
    ) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="autotune-"))
        self.log = log or self.scratch / "workers.log"
        self._numbers = itertools.count()
        self._running: dict[str, Worker[Any]] = {}
        self._lock = threading.Lock()
        self._server, self._connection = processes.start_helper(
            "autotune.worker.fork_server", environment, self.log, python
        )
        self._connection.send((str(self.scratch), tuple(preload or ())))
        self.is_alive = True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def start(
        self,
        call: Call[Request, Reply],
        request: Request,
        environment: dict[str, str] | None = None,
        log: Path | None = None,
        fresh: bool = False,
    ) -> Worker[Reply]:
        worker = Worker(call, self.scratch / f"{next(self._numbers)}.request", log or self.log)
        with self._lock:
            if not self.is_alive:
                worker.update(None, self._server.wait())
                return worker
            self._running[str(worker.request)] = worker
            with contextlib.suppress(ConnectionError, FileNotFoundError):  # the reader then ends the worker
                worker.request.write_text(json.dumps(call.message(request)))
                self._connection.send((str(worker.request), str(worker.log), environment or {}, fresh))
        return worker

    def close(self) -> None:
        """Ends the fork server and its workers, and removes their files."""
        self._server.terminate()  # it does not read its connection while it imports
        processes.stop_helper(self._server, self._connection)
        self._reader.join()
        self._connection.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _read(self) -> None:
        """Passes the server's news on to the workers. When the server goes, those still running end with it."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                request, pid, exit_code = self._connection.recv()
                worker = self._running[request]
                if exit_code is not None:
                    del self._running[request]
                worker.update(pid, exit_code)
        with self._lock:
            self.is_alive = False
            for worker in self._running.values():
                worker.update(None, self._server.wait())
