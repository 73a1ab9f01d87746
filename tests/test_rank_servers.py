"""How ranks start: as forks of a waiting server, which must never hold a GPU."""

import contextlib
import os
import subprocess

import pytest
from in_worker import in_worker
from support import GPU, NO_COMPILER, ROOT, SHALLOW, make_space

from autotune.knobs.build import build_trial
from autotune.launch.cores import cores_held
from autotune.launch.node import Node
from autotune.launch.rank_environment import RankEnvironment
from autotune.launch.rank_servers import COLD_START, RankServers
from autotune.launch.sites import Site
from autotune.launch.workers import Workers
from autotune.spec.errors import WorkerKilled
from autotune.spec.trial import TrialLength
from autotune.worker.preloading import Preload

# As NVIDIA's driver does, it answers nothing until it has been started.
DRIVER = """
static int is_started;
int cuInit(unsigned flags) { is_started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return is_started ? 0 : 3; }
"""
# With it, DeepSpeed starts the driver as it loads, as version 0.16 does on a GPU. Each import is noted.
SITE = """
import ctypes, os, sys
def note(event, arguments):
    if event == "import" and arguments[0] in ("torch.nn", "deepspeed.accelerator") and arguments[0] not in seen:
        seen.add(arguments[0])
        print(arguments[0].partition(".")[0], dict(os.environ).get("RANK"), file=open({notes!r}, "a"), flush=True)
        driver = ctypes.CDLL({driver!r})
        if arguments[0] == "deepspeed.accelerator":
            driver.cuInit(0)
seen = set()
sys.addaudithook(note)
"""
LOADED = "def loaded():\n    import sys\n    return [name for name in ('first', 'second') if name in sys.modules]\n"


def train(node, trial):
    node.start(trial, range(trial.gpus), None)
    while not all(rank.report or rank.has_failed for rank in node.watch(1).ranks):
        pass
    return [rank.report for rank in node.stop().ranks]


def test_ranks_import_for_themselves_what_starts_the_gpus_driver(tmp_path):
    driver, notes = tmp_path / "libcuda.so.1", tmp_path / "notes"
    compiling = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver, "-x", "c", "-"]
    subprocess.run(compiling, input=DRIVER, text=True, check=True)
    (tmp_path / "sitecustomize.py").write_text(SITE.format(driver=str(driver), notes=str(notes)))
    variables = os.environ | NO_COMPILER | {"PYTHONPATH": str(tmp_path)}
    space = make_space(model=SHALLOW, gpus=1, global_batch=1, baseline={"optimizer": "adamw_torch"})
    trial = build_trial(space.setup, space.baseline, TrialLength(most_timed=1))

    with contextlib.closing(Node(RankEnvironment.of(Site.MACHINE, "cpu", 1, None, variables), [])) as node:
        (report,) = train(node, trial)
    assert (report.failure, len(report.update_seconds)) == (None, 1)
    # The first server went too far. The second stopped at torch, and the rank did the rest.
    assert notes.read_text().splitlines() == ["torch None", "deepspeed None", "torch None", "deepspeed 0"]


def server_of(folder, second, **variables):
    (folder / "first.py").write_text(LOADED)
    (folder / "second.py").write_text(second)
    environment = {"PYTHONPATH": f"{folder}:{ROOT / 'tests'}", **variables}
    return contextlib.closing(Workers(environment, Preload(("first", "second"), ("RANK",))))


@pytest.mark.parametrize(
    ("second", "loaded"),
    [
        ("import os; dict(os.environ); assert os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK') == '1'", ["first", "second"]),
        ("import os; os.getenv('RANK')", ["first"]),
        ("import sys, types; sys.modules['torch.cuda'] = types.SimpleNamespace(_is_in_bad_fork=lambda: 1)", ["first"]),
    ],
    ids=["harmless", "reads the rank", "makes torch refuse forks"],
)
def test_a_server_keeps_only_the_imports_that_forks_can_share(tmp_path, second, loaded):
    with server_of(tmp_path, second, PYTORCH_NVML_BASED_CUDA_CHECK="0") as server:
        assert in_worker(server, "first:loaded") == loaded
        assert in_worker(server, "os:getenv", "PYTORCH_NVML_BASED_CUDA_CHECK") == "0"


def test_a_server_that_is_killed_as_it_imports_says_so(tmp_path):
    second = "import os; os.kill(os.getpid(), 9)"
    with server_of(tmp_path, second) as server, pytest.raises(WorkerKilled, match="SIGKILL"):
        in_worker(server, "first:loaded")


def test_each_environment_has_its_server_and_the_longest_unused_goes(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")  # so that no server takes long
    environment = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}"}
    with contextlib.closing(RankServers(environment, None)) as servers:
        plain = servers.serving({}, is_script=True)
        ring = servers.serving({"NCCL_ALGO": "Ring"}, is_script=True)
        assert in_worker(ring, "os:getenv", "NCCL_ALGO") == "Ring"
        assert servers.serving({"HF_HOME": "cache", "RANK": "1"}, is_script=True) is plain
        assert servers.serving({}, is_script=False) is not plain
        servers.serving({"NCCL_ALGO": "Tree"}, is_script=True)
        assert (plain.is_alive, ring.is_alive) == (True, False)


def test_a_cold_start_can_be_asked_for():
    with contextlib.closing(RankServers({COLD_START: "1", "PYTHONPATH": str(ROOT / "tests")}, None)) as servers:
        server = servers.serving({}, is_script=False)
        assert "autotune.worker.task" in in_worker(server, "builtins:eval", "__import__('sys').orig_argv")


@pytest.mark.parametrize(
    ("knobs", "held"), [({}, 8), ({"offload_optimizer": "cpu"}, 48), ({"compile": True}, 48)], ids=str
)
def test_a_gpu_trial_leaves_the_cores_that_it_does_not_need(knobs, held):
    space = make_space(GPU, baseline=knobs)
    trial = build_trial(space.setup, space.baseline)
    assert (cores_held(trial, 48, 2), cores_held(trial, 6, 2)) == (held, 6)
    assert cores_held(trial.model_copy(update={"device": "cpu"}), 48, 2) == 48
