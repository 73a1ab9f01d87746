"""Which environment the workers get, and how knobs, checks and exports follow what it can do."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import CPU, GPU, OLDER, TINY_FACTS, TINY_JOB, finished_run

from autotune import BadInput
from autotune.inputs.inputs import Inputs
from autotune.inputs.interpreter import interpreter_at, interpreter_of
from autotune.inputs.job import read_job
from autotune.launch.estimator import Estimator
from autotune.launch.workers import Workers
from autotune.search.gate import Gate
from autotune.spec.capabilities import Capabilities
from autotune.spec.estimate import Estimate, Work
from autotune.tuning.training_place import find_place
from autotune.worker import calls
from autotune.worker.preloading import Preload

OLD = Capabilities(
    versions={"deepspeed": "0.16.0", "transformers": "4.51.0", "torch": "2.6.0"},
    default_clipping=0.0,
    pins_memory_by_default=False,
    missing_keys=["torch_autocast", "zero_optimization.leaf_module"],
    has_muon=False,
    can_recompute_frozen_parameters=False,
    checkpointing_name="gradient_checkpointing",
    can_checkpoint_some_layers=False,
    can_offload_checkpoints=False,
    dtype_argument="torch_dtype",
    can_watch_compiled_code=False,
    can_dry_run_a_gpu=False,
)
ENOUGH = {"torch": "2.6.0+cu124", "deepspeed": "0.16.0", "transformers": "4.51.0"}


def make_environment(folder, **versions):
    """A real environment whose libraries are empty, for what is decided before any is imported."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    for name, version in versions.items():
        (site / f"{name}.py").touch()
        (site / f"{name}-{version}.dist-info").mkdir()
        (site / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / "bin/torchrun").write_text(f"#!{folder}/bin/python\n")
    (folder / "bin/torchrun").chmod(0o755)
    return folder


def python_for(**job):
    return find_place(read_job(None, job), Path("log"), print, lambda: None).python


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    return make_environment(tmp_path / "theirs", **ENOUGH)


def test_python_may_be_a_folder_or_an_interpreter_whose_link_is_not_followed(theirs):
    assert interpreter_at("theirs") == interpreter_at("theirs/bin/python") == str(theirs / "bin/python")
    assert python_for(model="m", python="theirs") == str(theirs / "bin/python")
    assert python_for(model="m", python=sys.prefix) is None


def test_a_commands_own_interpreter_or_launcher_is_honoured(theirs, monkeypatch):
    python = str(theirs / "bin/python")
    assert python_for(command="theirs/bin/torchrun train.py") == python_for(command=f"{python} train.py") == python
    assert python_for(command="theirs/bin/torchrun train.py", python=sys.executable) is None
    monkeypatch.setenv("PATH", str(theirs / "bin"))
    assert python_for(command="torchrun train.py") == python_for(command="python train.py") == python


def test_a_launcher_that_pip_starts_through_the_shell(theirs):
    (theirs / "bin/torchrun").write_text(f"#!/bin/sh\n'''exec' '{theirs}/bin/python' \"$0\" \"$@\"\n' '''\n")
    assert interpreter_of("theirs/bin/torchrun") == str(theirs / "bin/python")


def test_only_a_bare_python_without_deepspeed_gives_way_to_the_tuners(theirs, monkeypatch, capsys):
    bare = make_environment(theirs.with_name("bare"), torch="2.6.0")
    with pytest.raises(BadInput, match=r"command: .*bare/bin/python has no deepspeed"):
        python_for(command="bare/bin/torchrun train.py")
    with pytest.raises(BadInput, match="command: /elsewhere/bin/python is not there"):
        python_for(command="/elsewhere/bin/python train.py")
    monkeypatch.setenv("PATH", str(bare / "bin"))
    assert python_for(command="python train.py") is None
    assert "has no DeepSpeed, so the trials run in the tuner's environment" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "version"), [("deepspeed", "0.15.4"), ("torch", "2.5.1"), ("transformers", "4.9.2")])
def test_what_is_too_old_is_refused_by_name(tmp_path, name, version):
    old = make_environment(tmp_path, **ENOUGH | {name: version})
    with pytest.raises(BadInput, match=f"python: .* has {name} {version}, and the oldest that can be tuned is"):
        python_for(model="m", python=old)


def test_a_program_that_is_not_python():
    with pytest.raises(BadInput, match="does not run as a Python interpreter"):
        python_for(model="m", python="true")


def test_python_names_a_folder_only_where_it_is_set(theirs):
    assert "python" not in Inputs.read(read_job(None, TINY_JOB)).identity()
    assert Inputs.read(read_job(None, TINY_JOB | {"python": "theirs"})).identity()["python"] == "theirs"


def test_another_interpreter_sees_our_code_and_none_of_our_libraries(theirs):
    from autotune.worker import boot, processes

    Path(next(theirs.glob("lib/*/site-packages")), "look.py").write_text(
        "from importlib.util import find_spec\n"
        "print([name for name in 'autotune wrapt cloudpickle ray optuna yaml train task'.split() if find_spec(name)])"
    )
    command = processes.python_command("look", python=str(theirs / "bin/python"))
    assert subprocess.check_output(command, env=boot.lending(), text=True) == "['autotune', 'wrapt', 'cloudpickle']\n"


def test_the_defaults_are_what_the_newest_libraries_can_do(workers):
    found = workers.start(calls.PROBE_CAPABILITIES, None).answer()
    assert found.model_copy(update={"versions": {}}) == Capabilities()


def test_the_valid_keys_are_those_of_the_users_deepspeed(workers):
    removed = {"sparse_gradients": True}
    with pytest.raises(BadInput, match="sparse_gradients: DeepSpeed refuses it, because this feature has been removed"):
        workers.start(calls.CHECK_BASE, removed).answer()
    with contextlib.closing(
        Workers({"DS_ACCELERATOR": "cpu"}, Preload((calls.CHECK_BASE.module,)), python=interpreter_at(str(OLDER)))
    ) as older:
        assert older.start(calls.CHECK_BASE, removed).answer() is None
        with pytest.raises(BadInput, match=r"leaf_module: DeepSpeed 0\.16\.0 does not have this key yet"):
            older.start(calls.CHECK_BASE, {"zero_optimization": {"leaf_module": {}}}).answer()


def old_space(hardware=GPU, facts=TINY_FACTS, python="/theirs/bin/python", **options):
    inputs = dataclasses.replace(Inputs.read(read_job(None, TINY_JOB | options)), capabilities=OLD, python=python)
    return inputs.space(inputs.setup(facts, hardware, 2))


def test_what_a_version_lacks_is_left_out_with_the_reason():
    space = old_space(base={"zero_optimization": {"stage": 2}, "torch_autocast": {}}, optimizers="muon")
    assert (space.values["checkpointing"], space.values["offload_activations"]) == ([False, True], [False])
    notes = " ".join([*space.setup.notes, *(note.text for note in space.notes)])
    assert "checkpointing=2 is not searched: transformers 4.51.0 checkpoints all layers or none" in notes
    assert "optimizer=muon is not in DeepSpeed 0.16.0" in notes
    assert "torch_autocast: DeepSpeed 0.16.0 does not have this key yet, and ignores it" in notes
    assert old_space(CPU).values["compile"] == [False]
    with pytest.raises(BadInput, match=r"set: offload_activations=true: transformers 4\.51\.0 cannot"):
        old_space(set={"offload_activations": True})


def test_experts_need_the_leaf_key_in_stage_3_unless_the_script_marks_them():
    experts = TINY_FACTS.model_copy(update={"expert_blocks": ["Block"]})
    space = old_space(facts=experts)
    assert "DeepSpeed 0.16.0 has no leaf_module key" in space.why_not(space.baseline)
    marked = old_space(facts=experts.model_copy(update={"has_leaf_modules": True}))
    assert marked.why_not(marked.baseline) is None


def test_a_dry_run_on_the_tuners_libraries_is_named_and_widens_the_gate():
    space = old_space(memory="1000MB")
    assert "torch 2.6.0 cannot dry-run a GPU, so dry runs use the tuner's own libraries" in " ".join(space.setup.notes)
    figures = {"peak_phase": "forward", "phase_peak_bytes": {}, "made_of": {}, "predicted_seconds": {}}
    over = Estimate(knobs={}, peak_bytes=1_600_000_000, host_peak_bytes=0, work=Work(), **figures)
    assert Gate(space.setup).refusal(over) is None
    assert Gate(space.setup).refusal(over.model_copy(update={"peak_bytes": 2_100_000_000}))
    assert Gate(space.setup.model_copy(update={"capabilities": Capabilities()})).refusal(over)


def test_a_tuner_that_is_installed_beside_an_old_torch_says_how_to_get_dry_runs():
    space = old_space(python=None)
    assert "give this one with --python" in Estimator(workers=None)(space.setup, space.baseline).reason


def test_exports_follow_the_libraries(tmp_path):
    knobs = {"checkpointing": True, "offload_optimizer": "cpu"}
    result = finished_run(tmp_path, knobs, changes={"capabilities": OLD})
    trainer, plain = result.export("trainer").folder, result.export("deepspeed").folder
    config = json.loads((plain / "ds_config.json").read_text())
    assert (config["gradient_clipping"], config["zero_optimization"]["offload_optimizer"]["pin_memory"]) == (0, False)
    arguments = json.loads((trainer / "training_args.json").read_text())
    assert arguments.items() >= {"gradient_checkpointing": True, "max_grad_norm": 0}.items()
    assert arguments["gradient_checkpointing_kwargs"] == {"use_reentrant": False}
    code = (plain / "tuned.py").read_text()
    assert "torch_dtype=DTYPE" in code
    assert 'model.gradient_checkpointing_enable({"use_reentrant": False})' in code
