"""Lets a Ray node of ours start although its agents are slow.

A raylet starts two agents, which serve metrics and runtime environments, and waits for each to write its ports into
files. After 15 s it aborts, and no setting changes that. On a loaded machine or a network file system their imports
take longer. We use neither agent, so for a late one we write what Ray does for a port that is not served.
"""

import contextlib
import threading
import time
from pathlib import Path

import psutil

_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
_NOT_SERVED = "-1"
_LOOK_SECONDS = 0.5  # between two searches for the raylet
_LATE_SECONDS = 8


def stand_in_if_late() -> None:
    """Watches, in a thread, for the raylet that this process or a descendant is about to start."""
    threading.Thread(target=_stand_in, daemon=True).start()


def _stand_in() -> None:
    while not (options := _options_of_the_raylet()):
        time.sleep(_LOOK_SECONDS)
    time.sleep(_LATE_SECONDS)
    for port in _PORTS:
        with contextlib.suppress(KeyError, OSError):  # this Ray has no such files, or has ended
            file = Path(options["--session_dir"], f"{port}_{options['--node_id']}")
            whole = file.with_suffix(".ours")
            whole.write_text(_NOT_SERVED)
            file.hardlink_to(whole)  # which fails if the agent was in time, and never shows half a file


def _options_of_the_raylet() -> dict[str, str]:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name() == "raylet":
                pairs = (word.partition("=") for word in process.cmdline())
                return {name: value for name, _, value in pairs}
    return {}
