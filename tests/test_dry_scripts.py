"""Dry runs of the user's own script: for a GPU with no weights at hand, and against real CPU ranks."""

import json
import shutil
from pathlib import Path

import pytest
from support import TINY

import autotune
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.report.predictions import estimate_headline
from autotune.spec.errors import RunFailed
from autotune.tuning.planner import open_planner

VOCABULARY, LIMIT = 4096, 256
COMMAND = (
    "python distil.py --deepspeed ds_config.json --output_dir out "
    "--gradient_accumulation_steps 2 --per_device_train_batch_size 1"
)
# It has a teacher, a loss of its own that picks by a mask, and rows far shorter than its limit.
DISTIL = """
import dataclasses, os, torch
from toy import collate, make_texts
from transformers import AutoConfig, AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

def note(what):
    with open("notes", "a") as file:
        print(what, file=file)

@dataclasses.dataclass
class Arguments(TrainingArguments):
    max_length: int = 256
    picks_by_value: bool = False

def load():
    if torch.cuda.is_available():
        return AutoModelForCausalLM.from_pretrained("model", dtype="bfloat16", attn_implementation="flash_attention_2")
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model"))

class Distiller(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        is_label = inputs.pop("labels") != -100
        ours = model(**inputs, use_cache=False).logits[is_label].float().log_softmax(-1)
        with torch.no_grad():
            theirs = teacher(**inputs, use_cache=False).logits[is_label].float().softmax(-1)
        torch.save(theirs, "kept.pt") if torch.cuda.is_available() else None
        return -(ours * theirs)[theirs > 0].sum() if arguments.picks_by_value else -(ours * theirs).sum()

note("started")
(arguments,) = HfArgumentParser(Arguments).parse_args_into_dataclasses()
teacher = load().requires_grad_(False)
teacher = teacher.cuda() if torch.cuda.is_available() else teacher
arguments.remove_unused_columns = False
note("prepared")
Distiller(model=load(), args=arguments, train_dataset=make_texts(256, 8, 24), data_collator=collate).train()
"""


@pytest.fixture
def project(warm, tmp_path):
    examples = Path(__file__).parents[1] / "trials/scripts"
    shutil.copy(examples / "toy.py", tmp_path)
    config = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}, "bf16": {"enabled": "auto"}}
    config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    (tmp_path / "ds_config.json").write_text(json.dumps(config))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(TINY | {"num_hidden_layers": 1, "vocab_size": VOCABULARY}))
    (tmp_path / "distil.py").write_text(DISTIL)
    (tmp_path / "kept.pt").write_text("mine")
    return tmp_path


def planner_of(command, **job):
    return open_planner(Inputs.read(read_job(None, {"command": command, "gpus": 2, **job})))


def test_the_dry_run_of_a_script_has_the_peak_of_its_real_ranks(project, bench):
    with planner_of(COMMAND) as planner:
        space = planner.space()
        knobs = space.baseline | {"micro_batch": 2}  # which is forked from where the baseline had its model
        estimate = planner.estimator(space.setup, knobs)
    bench.start(build_trial(space.setup, knobs))
    record = bench.finish()
    assert record.status == "ok", record.reason
    assert estimate.peak_bytes == pytest.approx(record.peak_bytes, rel=0.01)
    # The script's loss has met rows of its limit, though none of its data is a tenth as long.
    assert record.peak_bytes > 3 * 2 * (LIMIT - 24) * VOCABULARY * 4


def test_a_script_is_started_once_for_a_gpu_without_weights(project):
    with planner_of(f"{COMMAND} --bf16", gpu="A100-80GB") as planner:
        space = planner.space()
        one, two = (planner.estimator(space.setup, space.baseline | {"micro_batch": size}) for size in (1, 2))
    setup = space.setup
    assert (setup.script.dry_route, setup.seq_len, setup.modelled.left_out) == ("script", LIMIT, [])
    assert (setup.precision, space.baseline["attention"]) == ("bf16", "flash_attention_2")
    assert one.made_of["parameters"] == pytest.approx(2 * 2 * setup.facts.parameters, rel=0.01)  # with the teacher
    assert two.made_of["logits"] == pytest.approx(2 * one.made_of["logits"], rel=0.1)
    assert two.work.flops == pytest.approx(one.work.flops, rel=0.01)  # an update has the same tokens
    # Its data is prepared for the survey, and once for all candidates that load the model alike.
    assert (project / "notes").read_text().split() == ["started", "prepared", "prepared"]
    assert (project / "kept.pt").read_text() == "mine"
    assert not (project / "out").exists()


def test_a_loss_that_needs_values_is_replayed_and_the_answer_says_so(project):
    command = f"{COMMAND} --bf16 --picks_by_value"
    answer = autotune.estimate(command=command, gpu="A100-80GB", gpus=2, set={"micro_batch": 2})
    script = answer.setup.script
    assert (script.dry_route, answer.knobs["micro_batch"], answer.fits) == ("replay", 2, True)
    assert "--per_device_train_batch_size 2" in " ".join(answer.outside_config)
    assert "distil.py, line" in script.why_not_dry
    assert "replay" in answer.setup.modelled.left_out[0]
    assert not estimate_headline(answer).startswith("Should fit:")
    assert answer.made_of["logits"] > 2 * LIMIT * VOCABULARY * 4


def test_a_script_that_never_trains_is_refused_with_its_reason(project):
    with pytest.raises(RunFailed, match=r"invalid int value.*use `run`"):
        autotune.estimate(command=f"{COMMAND} --max_length long", gpu="A100-80GB")
