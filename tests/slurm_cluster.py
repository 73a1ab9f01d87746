"""A real Slurm of two nodes on loopback.

unshare --net --pid --kill-child --mount-proc python slurm_cluster.py FOLDER COMMAND...

It runs the command with SLURM_CONF set, and stops the daemons after it. It needs root. It has a network of its own,
for its ports are fixed and it has no authentication, and its own process ids, so that no job outlives it.
It leaves the machine's cgroups alone.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

NODES = ("n1", "n2")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=8 RealMemory=1000 Gres=gpu:test:8
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=8 RealMemory=1000 Gres=gpu:test:8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def slurm(folder):
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname()))
    (folder / "gres.conf").write_text(f"Name=gpu Type=test File={folder}/gpu[0-7]\n")
    for index in range(8):  # Slurm hands these out as it would GPUs
        (folder / f"gpu{index}").symlink_to("/dev/null")
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "start this with `unshare --net`"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with (folder / "daemons.log").open("w") as log, contextlib.ExitStack() as daemons:
        for command in (["slurmctld", "-D", "-c"], *(["slurmd", "-D", "-N", node] for node in NODES)):
            daemon = daemons.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)
        deadline = time.monotonic() + 60
        while subprocess.getoutput("sinfo --noheader --format=%D%t") != f"{len(NODES)}idle":
            assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
            time.sleep(0.2)
        yield


if __name__ == "__main__":
    with slurm(Path(sys.argv[1])):
        sys.exit(subprocess.call(sys.argv[2:]))
