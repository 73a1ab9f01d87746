import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from ray_cluster import ray_cluster
from support import OLDER, SHALLOW, Command, wait_until, write_job

from autotune import BadInput
from autotune.launch.placement import Layout, plan_layout
from autotune.launch.sites import Site


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster([{"num_cpus": 2}] * 2) as started:
        yield started


def run_on(cluster, folder, **options):
    address, environment, _ = cluster
    job = write_job(
        folder, **{"model": SHALLOW, "space": {"knobs": {}}, "ray_address": address, "out": "run"} | options
    )
    command = [Path(sys.executable).with_name("autotune")]  # since `python -m` would take a user's autotune.py
    return Command("run", job, "--json", cwd=folder, environment=environment | {"HF_TOKEN": "hush"}, program=command)


def test_trials_run_side_by_side_and_never_share_a_device(cluster, tmp_path):
    # The others are far slower than the baseline, so that none of them is confirmed.
    (tmp_path / "autotune.py").write_text("raise SystemExit('Ray has put the working folder on an import path')")
    job = {"global_batch": 32, "seq_len": 4, "baseline": {"zero_stage": 1, "micro_batch": 16}}
    space = {"knobs": {"zero_stage": [1, 2], "micro_batch": [1]}}
    done = run_on(cluster, tmp_path, **job, trials=3, space=space).finish()
    assert done.status == 0, done.stderr
    trials = [trial for trial in done.json["trials"] if trial["launched"]]
    overlapping = [
        (a, b)
        for a, b in itertools.combinations(trials, 2)
        if a["started_at"] < b["started_at"] + b["seconds"] and b["started_at"] < a["started_at"] + a["seconds"]
    ]
    assert overlapping
    assert not any(b"hush" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert all(set(a["devices"]).isdisjoint(b["devices"]) for a, b in overlapping)


def test_one_trial_spans_two_nodes_and_outlives_the_loss_of_one(cluster, tmp_path):
    running = run_on(cluster, tmp_path, gpus=4, trials=1)
    wait_until(lambda: list(tmp_path.glob("run/trials/0001/rank0.log")))
    print(file=cluster[2], flush=True)
    done = running.finish()
    assert (done.status, "Going on." in done.stderr) == (0, True), done.stderr
    assert [trial["status"] for trial in done.json["trials"]] == ["ok"]
    assert [run["status"] for run in done.json["confirmation"]] == ["interrupted", "ok"]
    assert len({device.split("/")[1] for device in done.json["best"]["devices"]}) == 2
    assert len(list(tmp_path.glob("run/trials/0000/rank*.log"))) == 4


def test_workers_run_in_an_older_environment_that_has_nothing_of_ours(cluster, tmp_path):
    assert subprocess.run([OLDER / "bin/python", "-I", "-c", "import wrapt"], capture_output=True).returncode
    # Its DeepSpeed needs another kind of checkpoint for adapters in stage 3, and its models have other flags.
    job = {"python": str(OLDER), "lora_rank": 2, "baseline": {"checkpointing": True}, "trials": 1}
    done = run_on(cluster, tmp_path, **job, space={"knobs": {"checkpointing": "auto"}}).finish()
    assert done.status == 0, done.stderr
    best, capabilities = done.json["best"], done.json["setup"]["capabilities"]
    assert (best["versions"]["deepspeed"], best["versions"]["transformers"]) == ("0.16.0", "4.51.0")
    assert "ray" not in best["versions"]
    assert best["live"].items() >= {"zero_stage": 3, "checkpointing": True}.items()
    assert best["estimate"]["peak_bytes"] == pytest.approx(best["peak_bytes"], rel=0.01)
    assert (capabilities["default_clipping"], "zero_optimization.leaf_module" in capabilities["missing_keys"]) == (
        0,
        True,
    )
    assert 'gradient_checkpointing_enable({"use_reentrant": True})' in " ".join(best["outside_config"])
    assert "transformers 4.51.0 checkpoints all layers or none" in " ".join(done.json["notes"])


def test_doctor_checks_a_cluster(cluster, tmp_path):
    address, environment, _ = cluster
    done = Command("doctor", "--ray-address", address, "--json", cwd=tmp_path, environment=environment).finish()
    assert (done.status, [check["passed"] for check in done.json["checks"]]) == (0, [True] * 5), done.stdout
    assert (done.json["ops"]["fused_adam"], done.json["ops"]["cpu_adam"]) == ("built", "built")


def test_asking_for_more_than_the_cluster_has(cluster, tmp_path):
    done = run_on(cluster, tmp_path, gpus=8, global_batch=8).finish()
    assert (done.status, "the cluster has 4 CPUs" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("gpus", "layout"),
    [(None, Layout("cuda", 16, 8, 1, 12)), (2, Layout("cuda", 2, 2, 8, 12)), (12, Layout("cuda", 12, 6, 1, 12))],
)
def test_layouts_on_gpu_nodes(gpus, layout):
    nodes = [{"CPU": 4}, {"CPU": 96, "GPU": 8}, {"CPU": 96, "GPU": 8}]
    assert plan_layout(nodes, gpus, 1, Site.CLUSTER) == layout


def test_more_gpus_than_this_machine_has():
    with pytest.raises(BadInput, match=r"this machine has 2 GPUs.*nearest is 2"):
        plan_layout([{"CPU": 8, "GPU": 2}], 4, 1, Site.MACHINE)
