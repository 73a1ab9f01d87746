"""Runs a command, and watches its processes until one is a launcher or reports that it trains.

A launcher spends a second or more on importing torch before it does anything, so it is seen from outside in time,
whatever the command has done to its environment. This runs in a worker, so that nothing outlives the tuner.
"""

import contextlib
import json
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from autotune.inputs.command.words import split_launcher
from autotune.inputs.interpreter import PYTHON_NAME, interpreter_of
from autotune.launch.catch.traps import with_traps, without_traps
from autotune.spec.catch import CatchFiles, Caught
from autotune.spec.errors import BadInput
from autotune.spec.workload import NO_LAUNCHER
from autotune.worker import calls, processes

_LOOK_SECONDS = 0.02
_BACKGROUND_SECONDS = 60  # for what an ended command has left running to come to a launch


@calls.CATCH_LAUNCH.answered_by
def catch_launch(request: calls.CatchRequest) -> Caught | None:
    """Gives the process at which the command was stopped, or None if it ended without coming to a launch."""
    processes.adopt_orphans()  # or a launch under `nohup ... &` would slip away
    files = CatchFiles(tempfile.mkdtemp(dir=request.scratch))
    try:
        command = subprocess.Popen(request.words, env=with_traps(request.environment, files), stdin=subprocess.DEVNULL)
    except OSError as error:
        raise BadInput(
            f"command: '{request.words[0]}' cannot be started ({error.strerror}). Put bash before a script."
        ) from None
    try:
        caught = _Watcher(files).wait(command)
    finally:
        processes.kill_descendants()  # parents first, so no shell sees its child end and goes on
    if caught:
        caught.environment = without_traps(caught.environment, files)
    shutil.rmtree(files.folder, ignore_errors=True)
    return caught


class _Watcher:
    """Looks at all descendants of this process, over and over."""

    def __init__(self, files: CatchFiles) -> None:
        self._files = files
        self._first_words: dict[int, list[str]] = {}  # of each Python process, which may later become another program

    def wait(self, command: subprocess.Popen[bytes]) -> Caught | None:
        """Gives what was caught, as soon as there is something."""
        last_seen_running = time.monotonic()
        while True:
            descendants = _live_descendants()
            caught = self._look(descendants)
            if caught:
                caught.line = self._line_of(caught.pid) or caught.words
                return caught
            if command.poll() is None:
                last_seen_running = time.monotonic()
            elif not _live_descendants() or time.monotonic() - last_seen_running > _BACKGROUND_SECONDS:
                return None
            time.sleep(_LOOK_SECONDS)

    def _look(self, descendants: list[psutil.Process]) -> Caught | None:
        if self._files.scheduler.exists() and (scheduler := self._files.scheduler.read_text().strip()):
            raise BadInput(
                f"command: it hands the training to {scheduler}, and the tuner starts the ranks itself. "
                f"Nothing was submitted. Give the part that follows {scheduler}, on a machine that has the GPUs."
            )
        for process in descendants:
            with contextlib.suppress(psutil.Error, OSError):  # it has just ended
                caught = self._look_at(process)
                if caught:
                    return caught
        if self._files.caught.exists():
            return Caught(**json.loads(self._files.caught.read_bytes()))
        return None

    def _look_at(self, process: psutil.Process) -> Caught | None:
        words = process.cmdline()
        if not words or not PYTHON_NAME.fullmatch(Path(words[0]).name):
            return None
        self._first_words.setdefault(process.pid, words)
        launcher, arguments = split_launcher(words)
        if launcher != NO_LAUNCHER:
            return _as_started(process, words, ranks=None)
        if self._is_hooked(process) or "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
            return None
        # It would not tell us if it trained, so it cannot be left to go on. A script is most likely the training.
        if arguments and arguments[0].endswith(".py"):
            return _as_started(process, words, ranks=1)
        raise BadInput(
            f"command: `{shlex.join(words)}` runs with a PYTHONPATH of its own, which hides from the tuner whether it "
            "trains. Keep what the variable holds, as in PYTHONPATH=src:$PYTHONPATH."
        )

    def _is_hooked(self, process: psutil.Process) -> bool:
        if self._files.hooked(process.pid).exists():
            return True
        parent = process.parent()  # a fork has its parent's words, and its hook
        return parent is not None and parent.cmdline() == process.cmdline()

    def _line_of(self, pid: int) -> list[str] | None:
        """Gives the words of the outermost Python program above the process, or else its own first words."""
        pids = [pid]
        with contextlib.suppress(psutil.Error):
            pids += [parent.pid for parent in psutil.Process(pid).parents()]
        return next((self._first_words[each] for each in reversed(pids) if each in self._first_words), None)


def _live_descendants() -> list[psutil.Process]:
    live = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                live.append(process)
    return live


def _as_started(process: psutil.Process, words: list[str], ranks: int | None) -> Caught:
    folder = process.cwd()
    environment = process.environ()
    program = str(Path(folder, words[0])) if "/" in words[0] else words[0]
    python = interpreter_of(program, environment.get("PATH")) or process.exe()
    return Caught([python, *words[1:]], folder, environment, process.pid, ranks)
