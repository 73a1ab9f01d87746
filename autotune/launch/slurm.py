"""Spreads a private Ray over the nodes of a Slurm allocation.

Ray's head runs beside the tuner, which may be on a login node, and offers no devices. On every node, `srun`
starts `slurm_node.py`, so that the ranks get just the GPUs, cores and memory that Slurm gave the job.
"""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from autotune.spec.errors import RunFailed
from autotune.worker import processes

NODE_MODULE = "autotune.launch.slurm_node"
GREETING = "autotune: srun is at "  # a node's line of output, which the tuner's address follows
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on, step ids stand for a batch script or salloc's shell
# srun takes its defaults from the job's variables. Those per task, such as --cpus-per-task, would give our task only
# a part of its node. So it gets only these, which say how to reach Slurm.
_KEPT_FOR_SRUN = ("SLURM_CONF", "SLURM_CLUSTER", "SLURM_WORKING_CLUSTER", "SLURM_JOB_ID")
# A line of `scontrol --details show job`, and in it a count such as gpu:2(IDX:0-1) or gpu:a100:2(IDX:0-1).
_NODES_LINE = re.compile(r"^\s+Nodes=(?P<nodes>\S+) CPU_IDs=.* GRES=(?P<resources>.*)$", re.MULTILINE)
_GPU_COUNT = re.compile(r"\bgpu(?::[^:(,]+)?:(\d+)")
_SECONDS_TO_LEAVE = 5  # for the nodes to stop their processes and to remove their files


class Invitation(NamedTuple):
    """What a node's task needs to join the tuner's Ray."""

    address: str
    token: str
    visible_gpus: str | None  # that the user's command chose on each node


def allocated_nodes(environment: Mapping[str, str]) -> int:
    """Gives the number of nodes in the Slurm allocation that this process is in, or 0 outside of one."""
    count = environment.get("SLURM_JOB_NUM_NODES", "")
    return int(count) if count.isdecimal() and "SLURM_JOB_ID" in environment else 0


def has_other_nodes(environment: Mapping[str, str]) -> bool:
    """Tells whether this process's allocation has a node besides this machine. salloc may leave it on a login node."""
    is_on_a_node = "SLURMD_NODENAME" in environment
    return allocated_nodes(environment) > (1 if is_on_a_node else 0)


def why_not_all_nodes(environment: Mapping[str, str]) -> str | None:
    """Says why a run in an allocation with other nodes must keep to this machine, if it must."""
    step = environment.get("SLURM_STEP_ID", "")
    is_a_task = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environment
    if is_a_task:  # the other nodes then have tasks of their own
        return "this was started by srun. Leave srun out to tune on all of them"
    if not shutil.which("srun", path=environment.get("PATH")):
        return "there is no srun on the PATH"
    return None


def gpus_by_node(environment: Mapping[str, str]) -> dict[str, int]:
    """Gives the allocation's nodes by name, with the number of GPUs that it has on each."""
    job_id = environment["SLURM_JOB_ID"]
    # One job of an array has the array's id, for which all of them are shown.
    jobs = _scontrol(environment, "--details", "show", "job", job_id).split("\n\n")
    job = next((job for job in jobs if job.lstrip().startswith(f"JobId={job_id} ")), "")
    counts: dict[str, int] = {}
    for line in _NODES_LINE.finditer(job):
        gpus = sum(map(int, _GPU_COUNT.findall(line["resources"])))
        counts |= dict.fromkeys(_scontrol(environment, "show", "hostnames", line["nodes"]).split(), gpus)
    if not counts:
        raise RunFailed(f"Slurm's job {job_id} has no nodes any more. Ask for a new allocation.")
    return counts


class Steps:
    """The job steps that hold Ray's nodes. Each stays for as long as its standard input is open.

    One step for all nodes would be simpler, but Slurm does not then give each task all of its node's GPUs.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        """Starts a task on each node of the allocation. Their errors go where ours do."""
        self._sruns = [_start_step(node, gpus, environment) for node, gpus in gpus_by_node(environment).items()]
        self.nodes = len(self._sruns)

    def head_address(self, seconds: float) -> str | None:
        """Gives the address at which the tasks reach this machine, or None if any has not started in time."""
        giving_up = threading.Timer(seconds, self._cancel)
        giving_up.start()
        try:
            return self._address_in_greetings()
        finally:
            giving_up.cancel()

    def _address_in_greetings(self) -> str | None:
        addresses = []
        for srun in self._sruns:
            assert srun.stdout is not None
            greetings = (line for line in srun.stdout if line.startswith(GREETING))  # a site's prolog may print too
            greeting = next(greetings, None)
            if not greeting:
                return None
            addresses.append(ipaddress.ip_address(greeting.removeprefix(GREETING).strip()))
        # The task on this very machine may see it at a loopback address.
        return str(min(addresses, key=lambda address: address.is_loopback))

    def invite(self, invitation: Invitation) -> None:
        """Tells the tasks which Ray to join. Its token goes this way, where other users cannot see it."""
        for srun in self._sruns:
            assert srun.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # `any_has_ended` then tells
                os.write(srun.stdin.fileno(), f"{json.dumps(invitation)}\n".encode())

    @property
    def any_has_ended(self) -> bool:
        """Whether some node's task has ended."""
        return any(srun.poll() is not None for srun in self._sruns)

    def close(self) -> None:
        """Has the tasks clean up and end."""
        for srun in self._sruns:
            assert srun.stdin is not None
            srun.stdin.close()
        self._wait()
        self._cancel()
        self._wait()

    def _cancel(self) -> None:
        for srun in self._sruns:
            srun.terminate()  # if it is still there, it then cancels its step

    def _wait(self) -> None:
        until = time.monotonic() + _SECONDS_TO_LEAVE
        for srun in self._sruns:
            with contextlib.suppress(subprocess.TimeoutExpired):
                srun.wait(max(0, until - time.monotonic()))


def _start_step(node: str, gpus: int, environment: Mapping[str, str]) -> subprocess.Popen[str]:
    options = [
        f"--nodelist={node}",
        "--nodes=1",
        "--ntasks=1",
        "--job-name=autotune",
        "--whole",  # all cores that the job has on the node
        "--overlap",  # with the shell that the user may be sitting in
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
    ]
    if gpus:  # or the step would get those of one task, under --gpus-per-task
        options.append(f"--gpus={gpus}")
    return subprocess.Popen(
        ["srun", *options, *processes.python_command(NODE_MODULE)],
        env=_for_srun(environment),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _scontrol(environment: Mapping[str, str], *words: str) -> str:
    answer = subprocess.run(["scontrol", *words], env=environment, capture_output=True, text=True)
    if answer.returncode:
        raise RunFailed(f"`scontrol {' '.join(words)}` failed: {answer.stderr.strip()}")
    return answer.stdout


def _for_srun(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_KEPT_FOR_SRUN) or not name.startswith(("SLURM_", "SRUN_"))
    }
