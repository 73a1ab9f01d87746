"""The manual's examples, as they are printed, on small models and two CPU ranks."""

import json
import re
import shlex
import shutil
import signal
import sys

import jsonschema
import pytest
import yaml
from in_worker import in_worker
from released_support import copy_project
from support import RECORDED, ROOT, TINY, finished_run

import autotune
from autotune.cli.main import app
from autotune.inputs.gpu_list import read_job_and_gpus
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.inputs.space_file import read_space
from autotune.inputs.sweep import read_sweep
from autotune.search.advice import Advice
from autotune.service import schedule, server, sweep
from autotune.tuning import doctor, planner, remote_run, run

BLOCKS = [
    (page.stem, language, text)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
]
COMMANDS = [
    shlex.split(found, comments=True)
    for _, language, text in BLOCKS
    if language in ("sh", "bash", "crontab", "ini", "yaml")
    for found in re.findall(r"(?:^|/|-m )autotune ([a-z].*?)(?: >>.*)?$", text.replace("\\\n", " "), re.MULTILINE)
]
SMALL_RUN = {"gpus": 2, "trials": 1, "space": "none.yaml", "precision": "fp32"}
SMALL_PLAN = {"space": "one.yaml"}
ONE_LAYER = dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers"), 1)
REFUSED = ["estimate", "trials/qwen2-adam-mini.yaml"]  # as its page says


def blocks(page, language):
    return [text for name, kind, text in BLOCKS if (name, kind) == (page, language)]


class Accepted(Exception):
    """The input was read in full. What follows takes hours or a cluster, and has tests of its own."""


def accept(*_, **__):
    raise Accepted


@pytest.fixture
def project(tmp_path, warm):
    """The files that the examples name. A folder takes the place of the Hub model of the same name."""
    for name in ("Qwen/Qwen2-0.5B", "Qwen/Qwen2-7B", "my-model"):
        (tmp_path / name).mkdir(parents=True)
        model = TINY | {"model_type": "qwen2", "num_key_value_heads": 2, "num_hidden_layers": 1}
        (tmp_path / name / "config.json").write_text(json.dumps(model))
    shutil.copytree(ROOT / "trials/scripts", tmp_path, dirs_exist_ok=True)
    shutil.copytree(RECORDED, tmp_path / "runs/qwen")
    shutil.copytree(RECORDED, tmp_path / "trials/recorded")
    shutil.copy("with_trainer.py", "train.py")
    shutil.copy("ds_config.json", "ds.json")
    (tmp_path / "finetune.sh").write_text("torchrun train.py")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    for path in ROOT.glob("trials/*.yaml"):
        job = yaml.safe_load(path.read_text())
        if isinstance(job["model"], dict):
            job["model"] |= {key: 1 for key in ONE_LAYER if key in job["model"]}
        (tmp_path / "trials" / path.name).write_text(json.dumps(job))
    files = {"job.yaml": blocks("jobs", "yaml")[0], "night.yaml": blocks("sweeps", "yaml")[0]}
    for name, text in (files | {"none.yaml": "knobs: {}", "one.yaml": "knobs: {zero_stage: [0]}"}).items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def signals_restored():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def command_line(words, **options):
    return app([*words, *(f"--{key}={value}" for key, value in options.items())], standalone_mode=False) or 0


def commands(*names):
    """Gives a test the examples of these commands. One that several pages print runs once."""
    chosen = {shlex.join(words): words for words in COMMANDS if words[0] in names}
    return pytest.mark.parametrize("words", list(chosen.values()), ids=[line[:70] for line in chosen])


def test_every_command_has_an_example():
    assert {words[0] for words in COMMANDS} == {command.callback.__name__ for command in app.registered_commands}


@commands("estimate", "plan")
def test_a_prediction_gives_its_answer(project, words, capsys, monkeypatch):
    if words == REFUSED:
        with pytest.raises(autotune.BadInput, match="14 attention heads"):
            command_line(words)
        return
    if "--" in words:  # the user's own framework, which is not installed here
        monkeypatch.setattr(planner, "find_place", accept)
        with pytest.raises(Accepted):
            command_line(words)
        return
    monkeypatch.setattr(Advice, "for_one_config", lambda self: None)  # it is slow, and has tests of its own
    assert command_line(words, **SMALL_PLAN if words[0] == "plan" else {}) in (0, 3)
    assert "Nothing was measured" in capsys.readouterr().out


@commands("export", "report")
def test_a_command_on_a_stored_run_writes_its_files(project, words, capsys):
    shutil.copytree(copy_project("0.1.0", project) / "runs/script", project / "runs/mine")  # a run of a command
    assert command_line(words) == 0
    assert {"export": "HOW_TO_USE.txt", "report": "report.html"}[words[0]] in capsys.readouterr().out


@commands("run", "sweep", "schedule", "serve", "doctor")
def test_a_command_with_trials_is_accepted(project, words, monkeypatch, signals_restored):
    for owner in (run.Run, remote_run.RemoteRun, sweep.SweepRun):
        monkeypatch.setattr(owner, "execute", accept)
    for module, name in ((schedule, "keep_schedule"), (server, "serve"), (doctor, "diagnose")):
        monkeypatch.setattr(module, name, accept)
    with pytest.raises(Accepted):
        command_line([word.removeprefix("/data/") for word in words])


def test_the_readmes_run(project, warm_ranks, capsys):
    words = next(words for words in COMMANDS if words[:2] == ["run", "--model"])
    assert command_line(words, **SMALL_RUN, **{"seq-len": 16, "global-batch": 4}) == 0
    assert "Best config: " in capsys.readouterr().out


def test_the_python_examples_that_tune_and_plan(project, warm_ranks, monkeypatch):
    tune, plan, answers = autotune.tune, autotune.plan, []
    shorter = {"seq_len": 16, "global_batch": 4, "out": "runs/small"}

    def small_tune(**job):
        answers.append(tune(**job | SMALL_RUN | (shorter if "seq_len" in job else {"global_batch": 2})))
        return answers[-1]

    monkeypatch.setattr(autotune, "tune", small_tune)
    monkeypatch.setattr(autotune, "plan", lambda **job: plan(**job | SMALL_PLAN))
    names = {}
    for text in (*blocks("README", "python"), *blocks("python", "python")):
        if "from_pretrained" not in text:
            exec(text, names)
    assert [answer.status for answer in answers] == ["ok"] * 3
    assert (names["estimate"].fits, names["plan"].gpus) == (True, 1)


@pytest.mark.parametrize("page", ["python", "exports"])
def test_the_python_examples_that_train(project, workers, page):
    result = finished_run(project / "runs/qwen")
    (text,) = [text for text in blocks(page, "python") if "AutoModelForCausalLM" in text]
    folder = result.export("trainer", project / "export").folder
    assert in_worker(workers, "exported_training:run_example", text, str(project), str(folder), TINY) == 3


def test_the_yaml_examples(project):
    schema = json.loads((ROOT / "docs/job.schema.json").read_text())
    for text in (*blocks("jobs", "yaml"), *blocks("dry-runs", "yaml")):
        (project / "example.yaml").write_text(text)
        jsonschema.validate(yaml.safe_load(text), schema)
        assert Inputs.read(read_job("example.yaml", {"model": "Qwen/Qwen2-0.5B"})).model["model_type"] == "qwen2"
    (project / "example.yaml").write_text(*blocks("plans", "yaml"))
    jsonschema.validate(yaml.safe_load(*blocks("plans", "yaml")), schema)
    assert [choice.price for choice in read_job_and_gpus("example.yaml", {})[1]] == [2.5, 1.4, 0.6]
    (project / "example.yaml").write_text(*blocks("knobs", "yaml"))
    assert read_space("example.yaml")["zero_stage"] == [2, 3]
    assert len(read_sweep("night.yaml", {}).jobs) == 8
