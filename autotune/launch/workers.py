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
from typing import Any

from autotune.launch import processes
from autotune.launch.task import answer_file
from autotune.spec.errors import BadInput, RunFailed


class Worker:
    """One task's process."""

    def __init__(self, request: Path, log: Path) -> None:
        self.request = request
        self.log = log
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.ended = threading.Event()
        self._doomed = False

    def kill(self) -> None:
        self._doomed = True
        if self.pid and not self.ended.is_set():
            processes.kill_tree(self.pid)

    def answer(self, check: Callable[[], None] = lambda: None) -> Any:
        """Waits for the function's value. `check` is called meanwhile, and may raise."""
        while not self.ended.wait(0.05):
            check()
        path = answer_file(self.request)
        answer = json.loads(path.read_bytes()) if path.exists() else {"error": self._last_words()}
        if "bad_input" in answer:
            raise BadInput(answer["bad_input"])
        if "error" in answer:
            raise RunFailed(answer["error"])
        return answer["value"]

    def update(self, pid: int | None, exit_code: int | None) -> None:
        self.pid, self.exit_code = pid, exit_code
        if exit_code is not None:
            self.ended.set()
        elif self._doomed:
            self.kill()

    def _last_words(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines() if self.log.exists() else []
        return f"a worker {describe_exit(self.exit_code)}" + (f". Its last words: {lines[-1]}" if lines else "")


def describe_exit(code: int | None) -> str:
    if code is not None and -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


class Workers:
    """With `preload`, tasks are forked with that module imported. Without, each gets a fresh interpreter."""

    def __init__(self, environment: Mapping[str, str], preload: str | None, log: Path | None = None) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="autotune-"))
        self.log = log or self.scratch / "workers.log"
        self._numbers = itertools.count()
        self._running: dict[Path, Worker] = {}
        self._lock = threading.Lock()
        self._server, self._connection = processes.start_helper(
            "autotune.launch.fork_server", processes.with_our_package(environment), self.log
        )
        self._connection.send((self.scratch, preload))
        self.is_alive = True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def start(
        self,
        function: str,
        *arguments: object,
        environment: dict[str, str] | None = None,
        log: Path | None = None,
        fresh: bool = False,
    ) -> Worker:
        worker = Worker(self.scratch / f"{next(self._numbers)}.request", log or self.log)
        with self._lock:
            if not self.is_alive:
                worker.update(None, self._server.wait())
                return worker
            self._running[worker.request] = worker
            with contextlib.suppress(ConnectionError, FileNotFoundError):  # the reader then ends the worker
                worker.request.write_text(json.dumps({"function": function, "arguments": arguments}))
                self._connection.send((worker.request, worker.log, environment or {}, fresh))
        return worker

    def close(self) -> None:
        self._server.terminate()  # it does not read its connection while it imports
        processes.stop_helper(self._server, self._connection)
        self._reader.join()
        self._connection.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                request, pid, exit_code = self._connection.recv()
                worker = self._running[request] if exit_code is None else self._running.pop(request)
                worker.update(pid, exit_code)
        with self._lock:
            self.is_alive = False
            for worker in self._running.values():
                worker.update(None, self._server.wait())
