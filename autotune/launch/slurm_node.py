"""The task that `srun` starts on each node of an allocation. It runs a Ray node until its standard input closes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import NoReturn

from autotune.launch import gpus, private_ray, slow_agents
from autotune.launch.slurm import GREETING, Invitation
from autotune.worker import processes
from autotune.worker.host import host_cores


def main() -> NoReturn:
    """Greets the tuner, joins the Ray that it names, and leaves nothing behind."""
    print(f"{GREETING}{os.environ['SLURM_LAUNCH_NODE_IPADDR']}", flush=True)
    line = sys.stdin.readline()
    if not line:  # the tuner has gone
        sys.exit(0)
    invitation = Invitation(*json.loads(line))
    home = private_ray.make_home()

    def leave(status: int) -> NoReturn:
        processes.kill_all_descendants()
        shutil.rmtree(home, ignore_errors=True)
        os._exit(status)

    def leave_with_the_tuner() -> None:
        sys.stdin.read()
        leave(0)

    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: leave(0))
    slow_agents.stand_in_if_late()
    ray = _start_ray(invitation, home)
    threading.Thread(target=leave_with_the_tuner, daemon=True).start()
    status = ray.wait()
    if status > 0:  # and not killed by `leave`
        private_ray.print_last_words(home)
    leave(max(status, 0))


def _start_ray(invitation: Invitation, home: Path) -> subprocess.Popen[bytes]:
    environment = processes.with_our_package(os.environ)
    if invitation.visible_gpus is not None:
        environment |= gpus.showing(invitation.visible_gpus.split(","))
    environment = private_ray.private_environment(environment, home) | private_ray.across_nodes(invitation.token)
    # Where Slurm does not confine a job, its tasks can run on all cores of the node.
    cores = min(host_cores(), int(os.environ["SLURM_CPUS_ON_NODE"]))
    words = private_ray.joining_words(invitation.address, cores, home)
    return subprocess.Popen(
        processes.python_command("ray.scripts.scripts", *words),
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,  # the tuner reads our standard output only as far as the greeting
    )


if __name__ == "__main__":
    main()
