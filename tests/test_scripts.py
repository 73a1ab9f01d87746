"""The user's own script: the shipped examples, tuned unmodified."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import TINY_FACTS, Command, autotune
from workload_contract import check_contract

from autotune.export.command.steps import script_steps
from autotune.inputs.command.script_job import surveyed
from autotune.inputs.command.words import read_command
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.trial import TrialLength
from autotune.spec.workload import Launch, Script, Survey
from autotune.tuning.local import read_launch
from autotune.tuning.survey import survey_script

EXAMPLES = Path(__file__).parents[1] / "trials/scripts"
TRAINER = (
    "python with_trainer.py --deepspeed ds_config.json --output_dir model --resume_from_checkpoint model/checkpoint-1 "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 4 --report_to wandb --save_steps 1"
)
ACCELERATE = "accelerate launch --config_file accelerate.yaml with_accelerate.py"
PLAIN = "deepspeed --num_gpus 1 with_deepspeed.py --deepspeed_config plain_ds_config.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("scripts") / "my project"
    shutil.copytree(EXAMPLES, path, ignore=shutil.ignore_patterns("__pycache__"))
    (path / "model").mkdir()
    (path / "model/weights").write_text("mine")
    return path


@pytest.fixture
def tuned(bench, folder, monkeypatch):
    """Surveys a command on the warm ranks, and gives its space."""
    monkeypatch.chdir(folder)

    def space_of(command, **job):
        inputs = Inputs.read(read_job(None, {"command": command, **job}))
        launch = read_launch(bench.workers, read_command(shlex.split(command)), lambda: None)
        script = survey_script(
            bench.pool, bench.workers, inputs, launch, bench.hardware, 2, folder / "..", lambda: None
        )
        inputs = surveyed(inputs, script, on_cpu=True)
        return inputs.space(inputs.setup(script.survey.facts, bench.hardware, 2))

    yield space_of
    assert [path.name for path in (folder / "model").iterdir()] == ["weights"]


def run(bench, space, **knobs):
    bench.start(build_trial(space.setup, space.nearest(knobs), TrialLength(most_timed=3, gathers_weights=True)))
    record = bench.finish()
    check_contract(record)
    return record


def test_a_trainer_script(bench, tuned):
    space = tuned(TRAINER, seq_len=256, base="ds_config.json")
    setup, survey = space.setup, space.setup.script.survey
    assert (setup.global_batch, setup.model["model_type"], survey.pinned) == (8, "llama", {})
    assert (space.baseline["zero_stage"], space.baseline["optimizer"]) == (3, "adamw_torch_fused")
    knobs = {"zero_stage": 1, "micro_batch": 2, "checkpointing": 2, "attention": "eager", "optimizer": "adamw_torch"}
    record = run(bench, space, **knobs)
    assert record.live.items() >= {"zero_stage": 1, "accumulation": 2, "checkpointed_layers": 1}.items()
    assert (record.live["optimizer"], record.live["attention_kernel"]) == ("adamw_torch", "eager (unfused)")
    assert (len(record.update_seconds), record.extrapolated) == (5, False)  # so that all trials time the same tokens
    assert "evaluate" in record.phase_peak_bytes
    # No text is longer than 64 tokens, yet the peak is that of 256.
    assert record.peak_bytes > record.phase_peak_bytes["forward"] + 2 * 256 * 512 * 4
    assert all(words in " ".join(setup.notes) for words in ("stretched to 256", "compile may", "one evaluation batch"))
    steps = "\n".join(script_steps(setup, record.knobs, build_trial(setup, record.knobs).ds_config, {}))
    assert "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --activation_checkpointing True" in steps
    assert 'attn_implementation="eager"' in steps


PAIRS = """
import dataclasses, os, shutil, sys
os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
import torch
from toy import collate, make_model, make_texts
from transformers import HfArgumentParser, Trainer, TrainingArguments

@dataclasses.dataclass
class Arguments(TrainingArguments):
    max_length: int = 200

(arguments,) = HfArgumentParser(Arguments).parse_args_into_dataclasses()
arguments.remove_unused_columns = False
group = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
print("time-out", group.options._timeout, "ninja", shutil.which("ninja"))
print("at the start", b"PYTORCH_ALLOC_CONF=" in open("/proc/self/environ", "rb").read())
Trainer(
    model=make_model(),
    args=arguments,
    train_dataset=make_texts(255, 16, 32) + make_texts(1, 90, 90),
    eval_dataset=make_texts(2, 16, 32) if arguments.eval_strategy != "no" else None,
    data_collator=lambda texts: collate(texts + texts),
).train()
"""


def test_a_script_like_trls_keeps_its_pairs_limit_evaluation_variables_and_time_out(bench, tuned, folder):
    (folder / "pairs.py").write_text(PAIRS)
    space = tuned(f"{TRAINER.replace('with_trainer', 'pairs')} --eval_strategy epoch --ddp_timeout 7200")
    setup, survey = space.setup, space.setup.script.survey
    assert (survey.rows_per_sample, space.values["micro_batch"], setup.global_batch) == (2, [1, 2, 4], 8)
    assert (setup.seq_len, survey.longest_row, survey.has_evaluation) == (200, 90, True)
    assert "stretched to 200 tokens, the script's max_length" in " ".join(setup.notes)

    record = run(bench, space, zero_stage=1, micro_batch=2, reduce_bucket_size=1000)
    assert "evaluate" in record.phase_peak_bytes
    assert record.environment["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    log = (bench.folder.trial_folder(record.number) / "rank0.log").read_text()
    assert f"time-out 2:00:00 ninja {Path(sys.executable).with_name('ninja')}\nat the start True" in log


@pytest.mark.parametrize(
    ("seen", "given", "proved"),
    [
        ({}, None, 64),
        ({"longest_row": 300}, None, 300),
        ({"longest_row": 300, "length_limit": 512}, None, 512),
        ({"longest_row": 300, "length_limit": 512}, 100, 300),
        ({"longest_row": 900, "length_limit": 512}, 100, 512),
        ({"length_limit": 512}, 1024, 1024),
        ({"length_limit": 4096, "facts": TINY_FACTS.model_copy(update={"positions_are_learned": True})}, None, 2048),
    ],
)
def test_the_length_at_which_the_fit_is_proved(folder, monkeypatch, seen, given, proved):
    monkeypatch.chdir(folder)
    lengths = {"has_tokens": True, "has_input_ids": True, "shortest": 16, "longest": 64, "facts": TINY_FACTS}
    survey = Survey(framework="trainer", ds_config={"train_batch_size": 8}, **lengths | seen)
    inputs = Inputs.read(read_job(None, {"command": TRAINER, "seq_len": given}))
    script = Script(launch=Launch(target="", folder=""), survey=survey)
    assert surveyed(inputs, script, on_cpu=True).job.seq_len == proved


def test_a_script_that_starts_a_launcher_is_stopped_before_it_does(tuned, folder):
    (folder / "starts.py").write_text("import os; os.system('A=1 torchrun toy.py; touch later')")
    with pytest.raises(RunFailed, match=r"starts torchrun itself.*bash -c"):
        tuned("python starts.py")
    assert not (folder / "later").exists()


def test_an_accelerate_script(bench, tuned):
    space = tuned(ACCELERATE)
    assert (space.setup.global_batch, space.setup.seq_len, space.values["micro_batch"]) == (8, 64, [2])
    assert (space.baseline["zero_stage"], space.values["optimizer"]) == (3, ["adamw_torch"])
    notes = " ".join(space.setup.notes)
    assert "micro_batch is pinned at 2: the script's data loader" in notes
    assert "Evaluation was not covered" in notes
    record = run(bench, space, zero_stage=2, checkpointing=True, reduce_bucket_size=41_088)
    assert record.live.items() >= {"zero_stage": 2, "checkpointed_layers": 2, "reduce_bucket_size": 41_088}.items()


def test_a_plain_script_from_a_shell_script(folder):
    (folder / "train.sh").write_text(f"echo once >> before\nexport HF_TOKEN=hush\n{PLAIN}\ntouch model/after\n")
    command = ("WANDB_API_KEY=hush", "bash", "train.sh")
    options = ("--trials", 2, "--set", "micro_batch=8", "--space", "quick", "--memory", "7MB", "--out", "run", "--json")
    done = autotune("run", *options, "--", *command, cwd=folder)
    assert done.status == 0, done.stderr
    assert "Whatever else it writes, it writes in every trial" in done.stderr
    best, baseline = done.json["best"], done.json["baseline"]
    assert (baseline["status"], best["live"]["micro_batch"], best["confirmed"]) == ("oom", 8, True)
    assert (best["ds_config"]["train_batch_size"], best["ds_config"]["optimizer"]["params"]["lr"]) == (8, 1e-3)
    assert "attention" not in best["knobs"]
    assert best["same_model"] == "not checked"
    assert [path.name for path in (folder / "model").iterdir()] == ["weights"]
    assert (folder / "before").read_text() == "once\n"
    assert not any(b"hush" in path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file())
    exported = autotune("export", "run", "--for", "command", "--json", cwd=folder).json
    assert shlex.split(exported["command"]) == ["bash", str(folder / "run/export/command/train.sh")]
    copy = json.loads((folder / "run/export/command/plain_ds_config.json").read_text())
    assert (copy["train_micro_batch_size_per_gpu"], copy["gradient_accumulation_steps"]) == (8, 1)

    again = Command("run", *options, "--time", "1s", "--", *command, cwd=folder).finish()
    assert again.json["best"]["knobs"] == best["knobs"]
    with (folder / "with_deepspeed.py").open("a") as script:
        script.write("# edited\n")
    assert "different job" in autotune("run", *options, "--", *command, cwd=folder).stderr


OWN_LOOP = """
import argparse, json, sys
assert "transformers" not in sys.modules  # it may set HF_HOME first
import deepspeed, os, torch
assert (torch.get_num_threads() > 1, os.environ["WANDB_MODE"]) == (True, "disabled")
torch.distributed.init_process_group("gloo")
arguments = argparse.Namespace(local_rank=-1)
teacher = torch.nn.Linear(8, 8).eval()
deepspeed.initialize(model=teacher, config={"train_micro_batch_size_per_gpu": 1})
model = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))
config = json.load(open("plain_ds_config.json"))
engine, *_ = deepspeed.initialize(arguments, model, torch.optim.SGD(model.parameters(), 0.1), config=config | {
    "zero_allow_untested_optimizer": True
})
assert arguments.local_rank >= 0
while True:
    try:
        engine.backward(engine(torch.zeros(3, 12, dtype=torch.long)).square().mean())
        engine.step()
    except torch.OutOfMemoryError:
        continue
"""


def test_a_script_whose_config_runs_out_is_still_surveyed_whole(bench, tuned, folder, monkeypatch):
    (folder / "own_loop.py").write_text(OWN_LOOP)
    survey = bench.pool.survey
    small_gpu = {"memory_bytes": 2_000_000}  # less than the bucket in its config
    monkeypatch.setattr(
        bench.pool, "survey", lambda request, *rest: survey(request.model_copy(update=small_gpu), *rest)
    )
    space = tuned("OMP_NUM_THREADS=3 WANDB_MODE=online python own_loop.py")
    assert "out of memory" in (folder.parent / "rank0.log").read_text() + (folder.parent / "rank1.log").read_text()
    assert (space.setup.seq_len, space.setup.global_batch, space.values["micro_batch"]) == (12, 3 * 8 * 2, [3])
    assert list(space.setup.script.settings) == ["plain_ds_config.json", "own_loop.py"]  # so that edits are noticed
    assert (space.baseline["zero_stage"], "optimizer" in space.baseline) == (2, False)
    assert "optimizer is pinned: the script makes its own SGD." in space.setup.notes


FORKED = """
import os, sys
loaded = {name.partition(".")[0] for name in sys.modules} & {"accelerate", "huggingface_hub", "transformers", "wandb"}
import numpy, torch
print("drew", torch.rand(1).item(), numpy.random.rand())
torch.distributed.barrier()
sys.exit(f"{sorted(loaded)} {os.environ['HF_HOME']}")
"""


def test_a_forked_rank_starts_as_a_fresh_one_does(tuned, folder):
    (folder / "forked.py").write_text(FORKED)
    with pytest.raises(RunFailed, match=r"exited with '\[\] cache'"):
        tuned("HF_HOME=cache python forked.py")
    logs = [(folder.parent / f"rank{rank}.log").read_text() for rank in (0, 1)]
    draws = [draw for log in logs for draw in log.rpartition("drew ")[2].split()[:2]]
    assert len(set(draws)) == 4


def test_a_script_that_fails_gives_its_own_error(tuned):
    with pytest.raises(RunFailed, match=r"does not train as it stands.*unrecognized arguments: --epochs"):
        tuned("python with_deepspeed.py --epochs 3")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("torchrun --nproc_per_node=4 --nnodes 2 toy.py --lr 1", {"gpus": 8, "arguments": ["--lr", "1"]}),
        ("python -u -m torch.distributed.run --standalone -m toy", {"target": "toy", "is_module": True}),
        ("python -um toy", {"target": "toy", "is_module": True}),
        ("A=b deepspeed --master_port 1 toy.py", {"environment": {"A": "b"}, "passes_local_rank": True, "gpus": None}),
        ("deepspeed --hostfile hosts toy.py", {"gpus": 12}),
        ("deepspeed --hostfile hosts --num_nodes 2 toy.py", {"gpus": 8}),
        ("deepspeed --hostfile hosts --num_gpus 2 toy.py", {"gpus": 6}),
        ("deepspeed --hostfile hosts --exclude b:0,1 toy.py", {"gpus": 10}),
        ("deepspeed --include localhost:2,3 toy.py", {"gpus": 2, "visible_gpus": "2,3"}),
        ("CUDA_VISIBLE_DEVICES=1 python toy.py", {"visible_gpus": "1", "environment": {}}),
    ],
)
def test_launchers_are_taken_off(workers, folder, monkeypatch, command, expected):
    monkeypatch.chdir(folder)
    (folder / "hosts").write_text("a slots=4\nb slots=4\n# c slots=4\nd slots=4\n")
    assert (
        read_launch(workers, read_command(shlex.split(command)), lambda: None).model_dump().items() >= expected.items()
    )


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"command": "bash -eo pipefail missing.sh"}, "there is no file 'missing.sh'"),
        ({"command": "python missing.py"}, "there is no file 'missing.py'"),
        ({"command": "A=b"}, "names no script"),
        ({"command": "python toy.py", "python": "/elsewhere"}, "python: there is no interpreter at '/elsewhere'"),
        ({"command": "python toy.py", "lora_rank": 8}, "lora_rank: a script brings its own"),
        ({"command": []}, "must be a list of words"),
    ],
)
def test_a_bad_command(folder, monkeypatch, job, words):
    monkeypatch.chdir(folder)
    with pytest.raises(BadInput, match=words):
        Inputs.read(read_job(None, job))


def test_what_the_script_overrides_or_fixes_cannot_be_set(folder, monkeypatch):
    monkeypatch.chdir(folder)
    config = json.loads((folder / "plain_ds_config.json").read_text()) | {"train_batch_size": 8}
    config["zero_optimization"]["stage"] = 1
    survey = Survey(framework="deepspeed", ds_config=config, facts=TINY_FACTS)

    def read(**job):
        inputs = Inputs.read(read_job(None, {"command": PLAIN, "base": "plain_ds_config.json", **job}))
        return surveyed(inputs, Script(launch=Launch(target="", folder=""), survey=survey), on_cpu=True)

    assert "zero_stage is pinned at 1: the script overrides the value in plain_ds_config.json." in read().notes
    with pytest.raises(BadInput, match="zero_stage=3 cannot take effect"):
        read(set={"zero_stage": 3})
    with pytest.raises(BadInput, match="the script trains with 8, not 16"):
        read(global_batch=16)


@pytest.mark.parametrize(
    ("command", "edited", "is_another_job"),
    [
        ("python with_trainer.py --deepspeed=ds_config.json", "ds_config.json", True),
        ("python -m with_trainer", "with_trainer.py", True),
        ("python with_trainer.py arguments.json", "ds_config.json", True),
        (ACCELERATE, "accelerate.yaml", True),
        ("python writes_its_config.py", "ds_config.json", False),
        ("python with_trainer.py --results results.json", "results.json", False),
    ],
)
def test_editing_the_training_settings_makes_another_job(tmp_path, monkeypatch, command, edited, is_another_job):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "arguments.json").write_text('{"deepspeed": "ds_config.json"}')
    (tmp_path / "writes_its_config.py").write_text('open("ds_config.json", "w")')
    before = Inputs.read(read_job(None, {"command": command})).identity()
    with (tmp_path / edited).open("a") as file:
        file.write("\n")
    assert (Inputs.read(read_job(None, {"command": command})).identity() != before) == is_another_job
