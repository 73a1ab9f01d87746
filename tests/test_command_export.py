"""`export --for command`, and the steps of a run's answer: both speak of the user's own command and files."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import GPU, TINY_FACTS, finished_run

from autotune import BadInput
from autotune.export.command.settings_text import REMOVE, changed_content, changed_text
from autotune.export.command.steps import script_steps
from autotune.inputs.command.script_files import files_of_launch
from autotune.spec.workload import Launch, Origin, Script, Survey

CONFIG = """{
\t"train_micro_batch_size_per_gpu": "auto",
\t"gradient_accumulation_steps": "auto",
\t"gradient_clipping": "auto",
\t"zero_optimization": {"stage": 3, "sub_group_size": 1e9, "reduce_bucket_size": "auto"}
}
"""
AS_THE_ENGINE_GOT_IT = {
    "train_batch_size": 4,
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "sub_group_size": 10**9, "reduce_bucket_size": 4096},
}
SCRIPTS_KNOBS = {"checkpointing": False, "attention": "sdpa", "optimizer": "adamw_torch_fused", "compile": False}
WINNER = SCRIPTS_KNOBS | {"zero_stage": 2, "micro_batch": 2, "reduce_bucket_size": 500, "overlap_comm": False}
OPTIONS = ["deepspeed", "per_device_train_batch_size", "gradient_accumulation_steps", "output_dir", "learning_rate"]
OPTIONS += ["activation_checkpointing", "activation_checkpointing_kwargs", "gradient_checkpointing", "cutoff_len"]
RECIPE = """### method
deepspeed: ds.json  # the usual one
cutoff_len: 512

### train
per_device_train_batch_size: 1   # more ran out of memory
learning_rate: 1.0e-4
"""


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Gives the result of a run of a command, in a project that has ds.json, and in which nothing had to train."""
    project = tmp_path / "it's mine"
    project.mkdir()
    monkeypatch.chdir(project)
    Path("ds.json").write_text(CONFIG)

    def result(command, line="", caught="", knobs=None, launch=None, **survey):
        words, line, caught = map(shlex.split, (command, line, caught))
        ran = caught or line or words
        target = next((word for word in ran if word.endswith(".py")), "launcher.py")
        arguments = ran[ran.index(target) + 1 :] if target in ran else []
        launch = Launch(
            **{"target": target, "arguments": arguments, "folder": str(project), "gpus": 2} | (launch or {})
        )
        survey = {"framework": "trainer", "options": OPTIONS, "knobs": SCRIPTS_KNOBS} | survey
        script = Script(
            launch=launch,
            survey=Survey(ds_config=AS_THE_ENGINE_GOT_IT, facts=TINY_FACTS, **survey),
            settings=files_of_launch(launch),
            origin=Origin(words=words, folder=str(project), line=line, caught_words=caught or line),
        )
        options = {"gpus": 2, "precision": "fp32", "base": AS_THE_ENGINE_GOT_IT}
        return finished_run(tmp_path / "run", WINNER | (knobs or {}), GPU, {"script": script}, **options)

    return result


def steps_of(result):
    winner = result._winner()
    return "\n".join(script_steps(winner.setup, winner.best.knobs, winner.best.ds_config, {}))


def words_of(exported):
    """Gives the command with the export's folder written as OUT."""
    return " ".join(shlex.split(exported.command)).replace(str(exported.folder), "OUT")


def copy_of(exported, name):
    return (exported.folder / name).read_bytes().decode().replace(str(exported.folder), "OUT")


def test_flags_are_changed_in_place_and_the_config_keeps_its_autos_and_its_layout(tuned):
    result = tuned("torchrun --nproc_per_node 2 train.py --deepspeed=ds.json --per-device-train-batch-size 1 --x 'a b'")
    exported = result.export("command")
    assert words_of(exported) == (
        "OMP_NUM_THREADS=1 torchrun --nproc_per_node 2 train.py --deepspeed=OUT/ds.json "
        "--per-device-train-batch-size 2 --x a b --gradient_accumulation_steps 1"
    )
    changed = CONFIG.replace('"stage": 3', '"stage": 2').replace('"auto"}', '500, "overlap_comm": false}')
    assert (copy_of(exported, "ds.json"), Path("ds.json").read_text()) == (changed, CONFIG)
    subprocess.run(["patch", "-p0", "-i", exported.folder / "changes.diff"], check=True, capture_output=True)
    assert Path("ds.json").read_text() == changed


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_llama_factory_gets_its_own_yaml_with_its_comments_and_its_length(tuned, newline):
    Path("x.yaml").write_bytes(RECIPE.replace("\n", newline).encode())
    knobs = {"checkpointing": True, "attention": "eager"}
    line = "/env/bin/python /env/bin/llamafactory-cli train x.yaml"
    caught = "/env/bin/python /env/bin/torchrun launcher.py x.yaml"
    result = tuned("llamafactory-cli train x.yaml", line, caught, knobs, recipe="llama-factory")
    exported = result.export("command")
    assert words_of(exported) == "OMP_NUM_THREADS=1 llamafactory-cli train OUT/x.yaml"
    added = "gradient_accumulation_steps: 1\nflash_attn: disabled\n"
    added += "disable_gradient_checkpointing: false\nuse_reentrant_gc: false\n"
    expected = RECIPE.replace("ds.json", "OUT/ds.json").replace("size: 1", "size: 2") + added
    assert copy_of(exported, "x.yaml") == expected.replace("\n", newline)
    assert "in x.yaml, set deepspeed to ds_config.json, in place of your own ds.json" in steps_of(result)
    assert "--deepspeed" not in steps_of(result)


def test_axolotl_gets_its_own_names_and_keeps_its_evaluation_batch(tuned):
    Path("x.yml").write_text("base_model: m\nsequence_len: 512\nmicro_batch_size: 1\ndeepspeed: ds.json\n")
    line = "python /env/bin/axolotl train x.yml"
    exported = tuned("axolotl train x.yml", line, "accelerate launch -m cli x.yml", recipe="axolotl").export("command")
    kept = {"base_model": "m", "sequence_len": 512, "deepspeed": "OUT/ds.json", "eval_batch_size": 1}
    assert yaml.safe_load(copy_of(exported, "x.yml")) == kept | {
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
    }


SHELL_SCRIPT = """#!/bin/bash
cd "$(dirname "$0")"
BATCH=1  # it's small
echo torchrun train.py
python prepare.py --per_device_train_batch_size 8
if true; then
  torchrun --nproc_per_node 2 train.py \\
    --deepspeed "$PWD/ds.json" \\
    --per_device_train_batch_size $BATCH \\
    --output_dir "$1" 2>&1 | tee log  # and then merge
fi
python merge.py
"""


def test_a_shell_script_is_changed_in_the_line_that_trains(tuned):
    Path("run.sh").write_text(SHELL_SCRIPT)
    line = "python /env/bin/torchrun --nproc_per_node 2 train.py --deepspeed ds.json --per_device_train_batch_size 1"
    exported = tuned("./run.sh out", f"{line} --output_dir out").export("command")
    assert words_of(exported) == "bash OUT/run.sh out"
    functions = (
        'torchrun() { pwd; printenv OMP_NUM_THREADS; printf "%s " "$@"; }; python() { :; }; export -f torchrun python'
    )
    printed = subprocess.check_output(["bash", "-c", f"{functions}; {exported.command}"], cwd="/", text=True)
    assert printed.replace(str(exported.folder), "OUT").splitlines()[1:] == [
        str(Path.cwd()),
        "1",
        "--nproc_per_node 2 train.py --deepspeed OUT/ds.json --per_device_train_batch_size 2 --output_dir out "
        "--gradient_accumulation_steps 1 ",
    ]
    unchanged = set(SHELL_SCRIPT.splitlines()) & set(copy_of(exported, "run.sh").splitlines())
    assert {"python prepare.py --per_device_train_batch_size 8", "python merge.py", "BATCH=1  # it's small"} < unchanged


def test_a_file_that_a_variable_names(tuned):
    Path("x.yaml").write_text(RECIPE)
    line = "python /env/bin/llamafactory-cli train x.yaml"
    command = "bash -c 'FILE=x.yaml; llamafactory-cli train $FILE && llamafactory-cli export $FILE'"
    exported = tuned(command, line, "torchrun launcher.py x.yaml", recipe="llama-factory").export("command")
    changed = "OMP_NUM_THREADS=1 llamafactory-cli train OUT/x.yaml"
    assert words_of(exported) == f"bash -c FILE=x.yaml; {changed} && llamafactory-cli export $FILE"


def test_where_the_line_cannot_be_found_the_launch_itself_is_given(tuned):
    launch = {"environment": {"NCCL_DEBUG": "a b"}, "secret_names": ["HF_TOKEN"]}
    exported = tuned("make train", "torchrun train.py --deepspeed ds.json", launch=launch).export("command")
    assert words_of(exported).startswith("OMP_NUM_THREADS=1 NCCL_DEBUG=a b torchrun train.py --deepspeed OUT/ds.json")
    assert all(words in str(exported) for words in ("before and after it is missing", "Set HF_TOKEN"))


def test_an_accelerate_config_loses_the_keys_that_accelerate_refuses_beside_a_file(tuned):
    Path("a.yaml").write_text(
        "distributed_type: DEEPSPEED  # mine\ndeepspeed_config:\n  zero_stage: 3\n  zero3_init_flag: true\n"
        "# the rest\nmixed_precision: 'no'\nnum_processes: 2\n"
    )
    launch = {"environment": {"ACCELERATE_USE_DEEPSPEED": "true"}, "accelerate_file": "a.yaml"}
    command = "accelerate launch --gradient_clipping 1 --config_file a.yaml train.py --gradient_clipping 1"
    result = tuned(command, launch=launch, knobs={"micro_batch": 1}, framework="accelerate")
    exported = result.export("command")
    assert words_of(exported).endswith("accelerate launch --config_file OUT/a.yaml train.py --gradient_clipping 1")
    assert copy_of(exported, "a.yaml") == (
        "distributed_type: DEEPSPEED  # mine\ndeepspeed_config:\n  zero3_init_flag: false\n"
        "  deepspeed_config_file: OUT/ds_config.json\n# the rest\nnum_processes: 2\n"
    )
    assert json.loads(copy_of(exported, "ds_config.json"))["zero_optimization"]["stage"] == 2
    assert "in a.yaml, set deepspeed_config_file" in steps_of(result)


def test_a_script_that_takes_no_flags_is_never_told_of_any(tuned):
    result = tuned("python -u train.py", knobs={"attention": "eager"}, launch={"gpus": None}, options=["help"])
    exported = result.export("command")
    assert words_of(exported) == "OMP_NUM_THREADS=1 python -u -m torch.distributed.run --nproc_per_node=2 train.py"
    for text in (steps_of(result), "\n".join(exported.steps)):
        assert "--deepspeed" not in text
        assert "in train.py, give the Trainer's arguments per_device_train_batch_size=2" in text
        assert 'attn_implementation="eager"' in text


def test_the_command_starts_the_ranks_that_the_trials_had(tuned):
    exported = tuned("deepspeed --num_gpus=8 train.py --deepspeed ds.json", launch={"gpus": 8}).export("command")
    assert "--num_gpus=2 train.py" in words_of(exported)


@pytest.mark.parametrize(
    ("program", "recipe", "added"),
    [("swift", "swift", "NPROC_PER_NODE=2 swift sft OUT/x.yaml"), ("trl", None, "must start as many")],
)
def test_a_framework_that_trained_in_one_process(tuned, program, recipe, added):
    Path("x.yaml").write_text(RECIPE)
    caught = "python sft.py --deepspeed ds.json --cutoff_len 512 --learning_rate 1e-4"
    line = f"python /env/bin/{program} sft x.yaml"
    exported = tuned(f"{program} sft x.yaml", line, caught, launch={"gpus": 1}, recipe=recipe).export("command")
    assert added in " ".join([words_of(exported), *exported.cautions])


def test_a_file_that_was_edited_since_is_named(tuned):
    result = tuned("torchrun train.py --deepspeed ds.json")
    Path("ds.json").write_text(f"{CONFIG}\n")
    assert "ds.json has changed since it was tuned" in str(result.export("command"))


def test_a_config_with_comments_or_old_names_is_written_anew(tuned):
    Path("ds.json").write_text('{ // mine\n"zero_optimization": {"stage": 3, "param_persistence_threshold": 7,}}')
    exported = tuned("torchrun train.py --deepspeed ds.json").export("command")
    zero = json.loads(copy_of(exported, "ds.json"))["zero_optimization"]
    assert zero.items() >= {"stage": 2, "stage3_param_persistence_threshold": 7}.items()


def test_a_run_of_a_model_has_no_command(tmp_path):
    with pytest.raises(BadInput, match="has no command of yours"):
        finished_run(tmp_path).export("command")


NAMES = st.sampled_from(["a", "b", "c"])
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.text("a #:'\"\né", max_size=5))
CONTENTS = st.dictionaries(NAMES, SCALARS | st.lists(SCALARS, max_size=2), min_size=2)


@given(
    inner=CONTENTS,
    outer=CONTENTS,
    key=st.sampled_from(["a", "new", "section.a", "section.new", "other.new"]),
    value=SCALARS | st.just(REMOVE),
    write=st.sampled_from([yaml.safe_dump, json.dumps, lambda content: json.dumps(content, indent="\t")]),
)
def test_any_key_can_be_changed_in_place(inner, outer, key, value, write):
    content = outer | {"section": inner}
    changed = changed_text(write(content), {key: value})
    read = yaml.safe_load if write is yaml.safe_dump else json.loads
    assert read(changed) == changed_content(content, {key: value})
