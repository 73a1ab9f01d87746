"""A user may have an autotune.py of their own, in the working folder or beside their script."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from support import RECORDED, ROOT

from autotune.inputs.command.words import read_command
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.tuning.local import read_launch
from autotune.tuning.survey import survey_script
from autotune.worker import boot

HARMFUL = "raise SystemExit('the wrong autotune was imported')\n"
# As a process of ours does before it runs the user's code.
GIVE_UP_THE_NAME = f"""
import runpy, sys
boot = runpy.run_path({boot.__file__!r})
boot["borrow"]()
import autotune.spec.errors
ours = sys.modules["autotune"]
boot["give_up_our_name"]()
import autotune
from autotune.spec.units import MIB
print(autotune is ours, getattr(autotune, "WHOSE", None), MIB)
"""


def printed_by(*command, cwd):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def test_the_command_and_our_processes_pass_it_by(tmp_path):
    (tmp_path / "autotune.py").write_text(HARMFUL)
    shutil.copy(RECORDED / "result.json", tmp_path)
    exported = printed_by(
        Path(sys.executable).with_name("autotune"), "export", ".", "--for=deepspeed", "--json", cwd=tmp_path
    )
    assert json.loads(exported)["framework"] == "deepspeed"
    assert "Usage:" in printed_by("env", "PYTHONPATH=.", sys.executable, boot.__file__, "autotune", "-h", cwd=tmp_path)


def test_the_users_code_gets_its_own_module_and_else_ours(tmp_path):
    assert printed_by(sys.executable, "-c", GIVE_UP_THE_NAME, cwd=tmp_path) == "True None 1048576"
    (tmp_path / "autotune.py").write_text("WHOSE = 'theirs'\n")
    assert printed_by(sys.executable, "-c", GIVE_UP_THE_NAME, cwd=tmp_path) == "False theirs 1048576"


def test_a_script_imports_the_one_beside_it(bench, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "trials/scripts", tmp_path / "project")
    monkeypatch.chdir(folder)
    (folder / "autotune.py").write_text("WHOSE = 'theirs'\n")
    script = folder / "with_deepspeed.py"
    script.write_text(f"import autotune\nassert autotune.WHOSE == 'theirs'\n{script.read_text()}")
    words = ["python", script.name, "--deepspeed_config", "plain_ds_config.json"]
    inputs = Inputs.read(read_job(None, {"command": words}))
    launch = read_launch(bench.workers, read_command(words), lambda: None)

    surveyed = survey_script(bench.pool, bench.workers, inputs, launch, bench.hardware, 2, tmp_path, lambda: None)

    assert surveyed.survey.facts.parameters > 100_000
