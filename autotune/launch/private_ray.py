"""The settings that keep a Ray of our own apart from any other, and on loopback unless it spans several nodes."""

import contextlib
import os
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune.launch import gpus, slow_agents
from autotune.spec.data import Config
from autotune.spec.units import MIB
from autotune.worker.host import host_cores

_OBJECT_STORE_BYTES = 80 * MIB  # just above Ray's minimum, because we send only small messages
_MAX_SOCKET_FOLDER_LENGTH = 20  # Ray adds about 70 characters, and a Unix socket's path may have 107
_START_SECONDS = 120  # Ray's own limits are 20 to 60 s, which a loaded machine or a network file system exceeds
_PATIENCE = {
    "RAY_NUM_REDIS_GET_RETRIES": _START_SECONDS,  # one a second
    "RAY_raylet_start_wait_time_s": _START_SECONDS // 2,  # Ray waits as long for a raylet that has died
    "RAY_gcs_server_request_timeout_seconds": _START_SECONDS,
    "RAY_py_gcs_connect_timeout_s": _START_SECONDS,
    "RAY_worker_register_timeout_seconds": _START_SECONDS,
    "RAY_agent_register_timeout_ms": 1000 * _START_SECONDS,
}
# We use no autoscaler, no dashboard, and no forwarding of logs.
_STARTERS_OF_IDLE_PROCESSES = ("start_monitor", "start_api_server", "start_log_monitor")
_LOGS_THAT_TELL_WHY = ("gcs_server.*", "raylet*", "*agent*")
_LAST_LINES = 20  # of each of them
_NOISE = (" [0x", " total (")  # mark the lines of C++ stacks and of statistics, which would crowd out the error


def make_home() -> Path:
    """Makes the folder for Ray's own files, with a path that is short enough for its sockets."""
    parent = tempfile.gettempdir()
    if len(parent) > _MAX_SOCKET_FOLDER_LENGTH:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="at-", dir=parent))


def private_environment(environment: Mapping[str, str], home: Path) -> dict[str, str]:
    """Gives the environment of the process that will import Ray, and prepares `home` to be its HOME."""
    # Without this file in its HOME, Ray asks cloud metadata addresses where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    without_ray_settings = {name: value for name, value in environment.items() if not name.startswith("RAY_")}
    return without_ray_settings | {
        **gpus.for_ray(environment),
        **{name: str(value) for name, value in _PATIENCE.items()},
        "HOME": str(home),
        "TMPDIR": str(home),  # so that removing one folder removes everything
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise follow HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",  # keeps the machine's other users out
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address
        "RAY_memory_monitor_refresh_ms": "0",  # we watch host memory ourselves, and stop only the ranks
        "RAY_worker_niceness": "0",  # the ranks would inherit it
        # We use one actor, so a process started ahead for each core would only slow the start.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def across_nodes(token: str) -> dict[str, str]:
    """Gives the variables that change for a Ray on several nodes, all of which need the same token."""
    return {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_TOKEN": token}


def start_head(home: Path, address: str | None = None) -> None:
    """Starts Ray and connects to it. With an `address`, other nodes can join it there, and it runs no trial itself."""
    import ray

    options: Config = {
        "address": "local",
        "include_dashboard": False,
        "log_to_driver": False,
        "num_cpus": host_cores(),
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": str(home / "r"),
    }
    if address:
        options |= {"_node_ip_address": address, "num_cpus": 0, "num_gpus": 0}
    _leave_out_idle_processes()
    slow_agents.stand_in_if_late()
    with outside_the_working_folder(home):
        ray.init(**options)


def _leave_out_idle_processes() -> None:
    """Each takes about a second to start, and `ray.init` has no option for them. A Ray that lacks one is left alone."""
    from ray._private.node import Node

    for name in _STARTERS_OF_IDLE_PROCESSES:
        if hasattr(Node, name):
            setattr(Node, name, lambda *_, **__: None)


@contextlib.contextmanager
def outside_the_working_folder(home: Path) -> Iterator[None]:
    """`ray.init` puts its folder first on every actor's import path, where a user's autotune.py would hide ours."""
    working_folder = Path.cwd()
    os.chdir(home)
    try:
        yield
    finally:
        os.chdir(working_folder)


def joining_words(address: str, cores: int, home: Path) -> list[str]:
    """Gives the words after `ray` that run a node of the head at `address`."""
    return [
        "start",
        "--block",
        f"--address={address}",
        f"--num-cpus={cores}",
        f"--temp-dir={home / 'r'}",  # nodes that share one race for the names of their sockets
        f"--object-store-memory={_OBJECT_STORE_BYTES}",
        # By default these are fixed numbers, which another job on the node may have taken.
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]


def print_last_words(home: Path) -> None:
    """Prints the ends of Ray's own logs, which are removed with `home`."""
    for pattern in _LOGS_THAT_TELL_WHY:
        for log in sorted(home.glob(f"r/session_2*/logs/{pattern}")):
            written = log.read_text(errors="replace").splitlines()
            lines = [line for line in written if line.strip() and not any(mark in line for mark in _NOISE)]
            if lines:
                print(f"The end of Ray's {log.name}:", *lines[-_LAST_LINES:], sep="\n  ", file=sys.stderr)
