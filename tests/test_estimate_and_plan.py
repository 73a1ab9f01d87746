import json
import signal

import pytest
from support import TINY, Command, autotune, wait_until

import autotune as api
from autotune.cli.main import app
from autotune.report.predictions import plan_sections
from autotune.spec.units import GIB

WIDE = {"model_type": "llama", "num_hidden_layers": 2}
SPACE = {"knobs": {"zero_stage": [1, 3], "micro_batch": "auto", "checkpointing": [False, True]}}
CARD = {"name": "Mine", "memory": "12GiB", "tflops": 100, "memory_gb_per_s": 500}


def test_estimate_says_what_dominates_and_exits_0(warm, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"intermediate_size": 4096}))
    options = [f"--model={tmp_path}", "--gpu=a10", "--gpus=1", "--seq-len=8192", "--memory=1.5GiB"]
    status = app(["estimate", *options], standalone_mode=False)
    assert status in (None, 0)
    printed = capsys.readouterr().out
    for words in (
        "Does not fit",
        "The largest part is activations",
        "checkpointing=true: saves",
        "Predicted speed on A10",
        "Nothing was measured",
    ):
        assert words in printed


def test_estimate_without_a_limit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    done = autotune("estimate", "--model", tmp_path, "--set", "micro_batch=3", "--json", cwd=tmp_path)
    assert done.status == 0, done.stderr
    answer = done.json
    assert (answer["fits"], answer["parameters"], answer["trainable_parameters"]) == (None, 229_952, 229_952)
    assert answer["host_peak_bytes"] == max(answer["phase_peak_bytes"].values()) >= answer["peak_bytes"] > 0
    assert (answer["setup"]["global_batch"], answer["knobs"]["checkpointing"]) == (3, False)


def test_a_fit_allows_for_what_is_outside_the_tensors(warm):
    answer = api.estimate(
        model=WIDE, gpu=CARD, gpus=2, seq_len=1024, base={"bf16": {"enabled": True}}, set={"zero_stage": 2}
    )
    assert answer.knobs["reduce_bucket_size"] == 500_000_000  # DeepSpeed's default
    assert answer.peak_bytes + answer.allowance_bytes == answer.least_memory_bytes
    assert answer.peak_bytes < answer.least_memory_bytes - 2.1 * GIB < answer.reserved_bytes
    assert answer.fits == (answer.peak_bytes + answer.allowance_bytes <= 12 * GIB)
    assert answer.tight == (0.9 < (answer.peak_bytes + answer.allowance_bytes) / (12 * GIB) <= 1.05)


def test_plan_ranks_what_should_fit(warm, tmp_path):
    plan = api.plan(model=WIDE, gpu=CARD, gpus=4, seq_len=2048, global_batch=32, space=SPACE, out=tmp_path, trials=14)
    speeds = [entry.predicted_tokens_per_s for entry in plan.shortlist]
    assert len(speeds) == 5
    assert speeds[1:] == sorted(speeds[1:], reverse=True)
    assert speeds[0] == max(entry.predicted_tokens_per_s for entry in plan.shortlist if not entry.tight)
    assert all(entry.fits and entry.ds_config["train_batch_size"] == 32 for entry in plan.shortlist)
    assert json.loads((tmp_path / "planned_ds_config.json").read_text()) == plan.shortlist[0].ds_config
    assert json.loads((tmp_path / "plan.json").read_text())["measured"] is False
    first = plan.shortlist[0]
    assert (plan.baseline.knobs["zero_stage"], plan.baseline.knobs["micro_batch"], plan.baseline.fits) == (3, 1, True)
    assert plan.predicted_speed_up == pytest.approx(speeds[0] / plan.baseline.predicted_tokens_per_s)
    effects = {effect.knob: effect for effect in plan.effects}
    assert {name: (effect.value, effect.basis) for name, effect in effects.items()} == {
        name: (first.knobs[name], "predicted") for name in SPACE["knobs"]
    }
    assert (first.knobs["checkpointing"], effects["checkpointing"].other_fits) == (True, False)
    assert effects["checkpointing"].speed_ratio < 1 < effects["micro_batch"].speed_ratio
    text = "\n".join(line for section in plan_sections(plan) for line in (section.title, *section.lines))
    for words in ("The baseline: predicted", "x the speed", "per_gpu: 1 -> ", "checkpointing=true against false"):
        assert words in text


def test_plan_finds_the_fewest_gpus_and_says_what_would_fit_with_fewer(warm, tmp_path, capsys):
    model, card = WIDE | {"num_hidden_layers": 1}, CARD | {"memory": "6GiB"}
    job = {"model": model, "gpu": card, "seq_len": 512, "global_batch": 16, "space": SPACE}
    fewest = api.plan(**job, find="gpus", trials=1)
    assert fewest.gpus > 1
    assert fewest.shortlist
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert app(["plan", "job.yaml", f"--gpus={fewest.gpus // 2}"], standalone_mode=False) == 3
    printed = capsys.readouterr().out
    for words in (f"{fewest.gpus} GPUs should fit", "not measured", "--space low_memory", "LoRA should fit"):
        assert words in printed
    assert "The baseline does not fit" in printed
    assert "would fit with --memory" in printed


def test_plan_finds_the_longest_sequence(warm):
    plan = api.plan(model=WIDE, gpu=CARD, gpus=4, global_batch=4, space=SPACE, find="seq_len", trials=1)
    best = plan.shortlist[0]
    assert 0.85 * 12 * GIB < best.peak_bytes + best.allowance_bytes <= 12 * GIB
    assert plan.seq_len > 4096


def test_ctrl_c_ends_a_plan(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps({"model": WIDE, "gpu": "H100", "gpus": 8, "trials": 10_000}))
    command = Command("plan", "job.yaml", cwd=tmp_path)
    seen = set()

    def has_reached_the_dry_runs():
        seen.update(command.processes())
        return len(seen) >= 6  # the command, its fork server, two probes and two dry runs

    wait_until(has_reached_the_dry_runs)
    command.process.send_signal(signal.SIGINT)
    assert (command.finish().status, command.processes()) == (130, []), command.stderr
    assert "Traceback" not in command.stderr
