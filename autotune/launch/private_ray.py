"""The settings that keep a Ray of our own on loopback, and apart from any other Ray on the machine."""

import site
from collections.abc import Mapping
from pathlib import Path

from autotune.spec.data import Config
from autotune.spec.units import MIB
from autotune.worker.host import host_cores

_OBJECT_STORE_BYTES = 80 * MIB  # just above Ray's minimum, because we send only small messages


def private_environment(environment: Mapping[str, str], home: Path) -> dict[str, str]:
    """Gives the environment of the process that will import Ray, and prepares `home` to be its HOME."""
    # Without this file in its HOME, Ray asks cloud metadata addresses where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    without_ray_settings = {name: value for name, value in environment.items() if not name.startswith("RAY_")}
    return without_ray_settings | {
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


def private_options(home: Path) -> Config:
    """Gives the arguments of `ray.init`."""
    return {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": host_cores(),
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": str(home / "r"),
    }
