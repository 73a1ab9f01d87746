"""`autotune run` and the Python API, end to end."""

import csv
import ipaddress
import json
import shutil
import time

import psutil
import pytest
from support import SHALLOW, TINY, TINY_JOB, Command, autotune, write_job

import autotune as api
from autotune.cli.main import app
from autotune.tuning.rewrite_report import write_report

BASE = {
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-4}},
    "gradient_clipping": 0.5,
    "csv_monitor": {"enabled": True, "output_path": "my_logs"},
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 50_000},
}
SPACE = {"knobs": {"micro_batch": [2, 4], "checkpointing": [False, True]}}
JOB = {"base": BASE, "space": SPACE, "seq_len": 256, "global_batch": 8, "memory": "12MB", "out": "run"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, bench):
    """One real run, beside the Ray of `bench`, with every socket that its processes open noted."""
    folder = tmp_path_factory.mktemp("run")
    command = Command("run", write_job(folder, **JOB), "--json", cwd=folder)
    command.addresses, command.names, command.folder = set(), set(), folder
    while command.process.poll() is None:
        for process in command.processes():
            try:
                command.names.add(process.name())
                sockets = process.net_connections() if psutil.version_info >= (6,) else process.connections()
            except psutil.Error:
                continue
            command.addresses |= {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
        time.sleep(0.5)
    return command.finish()


def test_the_winner_ran_fits_and_keeps_the_users_settings(run):
    assert run.status == 0, run.stderr
    result, best = run.json, run.json["best"]
    assert (result["format"], result["status"]) == (1, "ok")
    assert result["baseline"] == result["trials"][0]
    assert result["baseline"]["status"] == "oom"
    assert best["peak_bytes"] <= 12_000_000
    assert best["knobs"] in [trial["knobs"] for trial in result["confirmation"] if trial["status"] == "ok"]
    assert best["confirmed"] and not best["extrapolated"]
    assert {trial["status"] for trial in result["trials"] if not trial["launched"]} == {"oom"}
    config = best["ds_config"]
    assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * 2 == 8
    assert (config["gradient_clipping"], config["csv_monitor"]) == (0.5, BASE["csv_monitor"])
    assert config["optimizer"]["params"]["lr"] == 3e-4
    assert not (run.folder / "my_logs").exists()


def test_no_candidate_runs_twice(run):
    knobs = [json.dumps(trial["knobs"]) for trial in run.json["trials"]]
    assert len(knobs) == len(set(knobs)) > 1


def test_the_run_folder(run):
    folder = run.folder / "run"
    assert json.loads((folder / "result.json").read_text()) == run.json
    assert json.loads((folder / "ds_config.json").read_text()) == run.json["best"]["ds_config"]
    with (folder / "trials.csv").open() as table:
        assert [row["status"] for row in csv.DictReader(table)] == [trial["status"] for trial in run.json["trials"]]
    assert {path.name for path in (folder / "trials/0000").iterdir()} >= {"record.json", "rank0.log", "rank1.log"}
    assert "Best config" in (folder / "report.html").read_text()


def test_the_private_ray_stays_on_loopback_and_leaves_nothing(run):
    assert {"raylet", "gcs_server"} <= run.names
    addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in run.addresses]
    assert addresses
    assert all(address.is_loopback for address in addresses), run.addresses
    assert run.processes() == []


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace, which also sees attempts that fail at once")
def test_doctor_passes_and_contacts_nothing_but_loopback(tmp_path):
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto,sendmmsg", "-o", "calls"]
    program = ("-c", f"import os, sys; os.execvp('strace', [*{trace}, sys.executable, '-m', 'autotune', 'doctor'])")
    done = autotune(cwd=tmp_path, program=program)
    assert done.status == 0, done.stdout + done.stderr
    assert done.stdout.count("passed: ") == 5
    assert all(word in done.stdout for word in ("deepspeed 0.", "cpu_adam", "Compiler", "no GPU"))
    calls = [line for line in (tmp_path / "calls").read_text().splitlines() if "sa_family=AF_INET" in line]
    assert len(calls) > 10
    assert [line for line in calls if "127.0.0.1" not in line and '"::1"' not in line] == []


def test_a_finished_run_repeats_its_answer_in_words(run, warm_ranks, monkeypatch, capsys):
    monkeypatch.chdir(run.folder)
    assert app(["run", "job.yaml"], standalone_mode=False) == 0
    printed = capsys.readouterr().out
    for words in ("your config runs out of memory", "limit 11.44 MiB", "Set outside the config", "not carry over"):
        assert words in printed
    assert "deepspeed" not in run.stderr.lower()
    assert api.load(run.folder / "run").to_dict()["trials"] == run.json["trials"]


def test_a_killed_run_is_read_from_its_records(run, tmp_path):
    shutil.copytree(run.folder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("result.json", "report.html"))
    loaded = api.load(tmp_path / "run")
    assert (loaded.status, loaded.ds_config) == ("interrupted", run.json["best"]["ds_config"])
    assert "Best config so far" in write_report(tmp_path / "run").read_text()


def test_another_job_is_refused_and_nothing_is_lost(run):
    before = (run.folder / "run/result.json").read_bytes()
    refused = autotune("run", "job.yaml", "--seq-len", 64, cwd=run.folder)
    assert refused.status == 2
    assert "different job (it differs in seq_len)" in refused.stderr
    assert (run.folder / "run/result.json").read_bytes() == before


def test_a_folder_with_the_users_own_config_is_refused(tmp_path):
    (tmp_path / "ds_config.json").write_text("mine")
    with pytest.raises(api.BadInput, match=r"ds_config\.json would be lost"):
        api.tune(**TINY_JOB, out=tmp_path)
    assert (tmp_path / "ds_config.json").read_text() == "mine"


# The baseline's default bucket is over the limit, so there is only one config to confirm.
USER_SCRIPT = f"""
import sys
import autotune

result = autotune.tune(
    model={TINY}, seq_len=32, global_batch=2, precision="fp32", base={{}}, trials=2, out="run",
    baseline={{"zero_stage": 1}}, memory="100MB",
    set={{"reduce_bucket_size": 9000, "checkpointing": 2, "attention": "eager", "optimizer": "adamw_torch_fused"}},
    space={{"knobs": {{}}}},
)
assert not {{"torch", "ray"}} & set(sys.modules)
assert list(result.trials["number"]) == [0, 1]
assert autotune.load("run").ds_config == result.ds_config

import torch, transformers
torch.manual_seed(0)  # from a few starting points, the loss spikes at the last step
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**{TINY}))
engine = result.initialize(model, lr=0.01)
tokens = torch.randint(512, (result.knobs["micro_batch"], 32))
losses = []
for _ in range(8):
    losses.append(engine(input_ids=tokens, labels=tokens).loss)
    engine.backward(losses[-1])
    engine.step()
print([layer.gradient_checkpointing for layer in model.model.layers], model.config._attn_implementation,
      engine.basic_optimizer.defaults["fused"], engine.get_lr(), bool(losses[-1] < 0.9 * losses[0]), flush=True)
"""


def test_a_script_without_a_main_guard_tunes_and_trains(tmp_path):
    (tmp_path / "train.py").write_text(USER_SCRIPT)
    done = autotune(cwd=tmp_path, program=["train.py"])
    assert done.stdout.splitlines()[-1:] == ["[True, False, True, False] eager True [0.01] True"], done.stderr


def test_nothing_fits(warm_ranks, tmp_path, capsys):
    job = {"memory": "100KB", "trials": 3, "model": SHALLOW, "space": {"knobs": {"zero_stage": [1]}}}
    with pytest.raises(api.NothingFits) as raised:
        api.tune(**TINY_JOB | job, out=tmp_path / "run", quiet=True)
    result = raised.value.result
    assert (result.status, result.ds_config, set(result.trials["status"])) == ("nothing_fits", None, {"oom"})
    assert app(["run", str(write_job(tmp_path, **job, out="run"))], standalone_mode=False) == 3
    printed = capsys.readouterr().out
    for words in (
        "The closest",
        "over the limit of 97.66 KiB",
        "The largest part is",
        "A shorter sequence does not help",
    ):
        assert words in printed
    assert not (tmp_path / "run/ds_config.json").exists()


def test_a_broken_workload_ends_the_run_early_with_its_error(warm_ranks, tmp_path, capsys):
    job = write_job(tmp_path, model=TINY | {"num_key_value_heads": 3}, space="quick", trials=20, out="run")
    assert app(["run", str(job), "--json"], standalone_mode=False) == 1
    printed = capsys.readouterr()
    assert (json.loads(printed.out)["status"], len(json.loads(printed.out)["trials"])) == ("failed", 3)
    assert "The workload is broken whatever the config: RuntimeError" in printed.err


def test_an_op_that_cannot_be_built_ends_the_run(warm_ranks, tmp_path, capsys):
    base = {"optimizer": {"type": "Lamb"}}  # it has no CPU kernel
    assert app(["run", str(write_job(tmp_path, base=base, space={"knobs": {}}))], standalone_mode=False) == 1
    assert "FusedLambBuilder failed" in capsys.readouterr().out


def test_a_deadline_is_no_proof_that_nothing_fits(run, tmp_path):
    shutil.copytree(
        run.folder / "run", tmp_path / "run", ignore=lambda _, names: [n for n in names if n > "0000" and n.isdecimal()]
    )
    (tmp_path / "run/result.json").unlink()  # the other trials would be restored from it
    done = autotune("run", run.folder / "job.yaml", "--time", "1s", "--json", cwd=tmp_path)
    assert (done.status, done.json["status"], done.json["baseline"]["status"]) == (1, "failed", "oom")
    assert not (tmp_path / "run/ds_config.json").exists()
