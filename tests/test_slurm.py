"""A run in an allocation of a real Slurm, whose two nodes are daemons on this machine."""

import json
import os
import re
import shutil
import sys

import pytest
from support import QUICK_JOB, ROOT, Command, ranks_among, wait_until, write_job

from autotune.launch.sites import Site, note_on_slurm, site_of

needs_slurm = pytest.mark.skipif(
    not (shutil.which("slurmd") and os.geteuid() == 0), reason="needs Slurm's daemons, and root to start them"
)


def under_slurm(folder, *command):
    """Each node has one core, so two CPU ranks cannot be on the same one."""
    (folder / "slurm").mkdir()
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    namespaces = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    words = [*one_core, *namespaces, sys.executable, ROOT / "tests/slurm_cluster.py", folder / "slurm", *command]
    return Command(*words, cwd=folder, program=("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"))


@needs_slurm
def test_the_manuals_batch_script_tunes_on_both_nodes_and_leaves_nothing(tmp_path):
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    (tmp_path / "tune.sbatch").write_text(script)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    write_job(
        tmp_path, **QUICK_JOB | {"gpus": 2, "global_batch": 2, "out": "run"}, baseline={"optimizer": "adamw_torch"}
    )

    running = under_slurm(
        tmp_path, "sh", "-c", "sbatch --wait --output=out tune.sbatch; echo $? > status; exec sleep 600"
    )

    status = tmp_path / "status"

    def both_ranks():
        assert running.process.poll() is None, running.stderr
        assert not status.exists(), (tmp_path / "out").read_text()
        ranks = ranks_among(running.processes())
        return len(ranks) == 2 and [rank.environ() for rank in ranks.values()]

    for variables in wait_until(both_ranks):
        assert variables["ROCR_VISIBLE_DEVICES"] == "0,1,2,3,4,5,6,7"  # the node's, and not one task's
        assert (variables["HOME"], "RAY_AUTH_TOKEN" in variables) == (os.environ["HOME"], False)
    homes = {process.environ()["HOME"] for process in running.processes() if process.name() == "raylet"}
    wait_until(lambda: status.exists() and status.read_text())
    printed = (tmp_path / "out").read_text()
    assert status.read_text() == "0\n", printed
    assert ("Starting Ray on the allocation's 2 node(s)." in printed, "Going on." in printed) == (True, False)
    best = json.loads((tmp_path / "run/result.json").read_text())["best"]
    assert len({device.split("/")[1] for device in best["devices"]}) == 2
    assert (len(homes), [home for home in homes if os.path.lexists(home)]) == (3, [])
    wait_until(lambda: not [found for found in running.processes() if "SLURM_JOB_ID" in found.environ()], 30)


@needs_slurm
def test_each_job_of_an_array_finds_its_own_nodes(tmp_path):
    code = "import os; from autotune.launch.slurm import gpus_by_node; print(gpus_by_node(os.environ))"
    both_are_running = "touch $SLURM_ARRAY_TASK_ID.up; until [ -e 0.up -a -e 1.up ]; do sleep 0.1; done"
    script = f"{both_are_running}; {sys.executable} -c '{code}'; sleep 2"
    options = ("--wait", "--array=0-1", "--gpus=3", "--mem=1000", "--output=%a.out")
    done = under_slurm(tmp_path, "sbatch", *options, "--wrap", script).finish()
    assert done.status == 0, done.stderr
    assert {path.read_text() for path in tmp_path.glob("[01].out")} == {"{'n1': 3}\n", "{'n2': 3}\n"}


@pytest.fixture
def allocation(tmp_path):
    (tmp_path / "srun").touch(0o755)
    return {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "n1", "PATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("changes", "site", "words"),
    [
        ({}, Site.ALLOCATION, "Starting Ray"),
        ({"SLURM_STEP_ID": "4294967290"}, Site.ALLOCATION, "Starting Ray"),  # salloc's shell
        ({"SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1"}, Site.ALLOCATION, "Starting Ray"),  # srun --pty bash
        ({"SLURM_STEP_ID": "0"}, Site.MACHINE, "Leave srun out"),
        ({"PATH": "/nowhere"}, Site.MACHINE, "no srun"),
    ],
)
def test_which_nodes_of_an_allocation_are_used_is_said(allocation, changes, site, words):
    assert site_of(None, allocation | changes) is site
    assert words in note_on_slurm(None, allocation | changes)


def test_only_other_nodes_need_srun(allocation):
    one_node = allocation | {"SLURM_JOB_NUM_NODES": "1"}
    assert (site_of(None, one_node), note_on_slurm(None, one_node)) == (Site.MACHINE, None)
    del one_node["SLURMD_NODENAME"]  # as in salloc's shell on a login node
    assert site_of(None, one_node) is Site.ALLOCATION
    assert (site_of("auto", allocation), note_on_slurm("auto", allocation)) == (Site.CLUSTER, None)
