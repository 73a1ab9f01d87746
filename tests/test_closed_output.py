"""A terminal or a pipe that closes takes the output with it, and nothing else."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from support import RECORDED

AUTOTUNE = [sys.executable, "-m", "autotune"]


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def closed_terminal():
    window, terminal = pty.openpty()
    os.close(window)
    return terminal


def status_with(output, command, folder, **environment):
    try:
        return subprocess.run(
            command, cwd=folder, stdout=output, stderr=output, env=os.environ | environment
        ).returncode
    finally:
        os.close(output)


@pytest.mark.parametrize("closed", [closed_pipe, closed_terminal])
def test_a_command_keeps_its_exit_status_without_a_reader(tmp_path, closed):
    shutil.copy(RECORDED / "result.json", tmp_path)
    assert status_with(closed(), [*AUTOTUNE, "export", ".", "--for", "deepspeed"], tmp_path) == 0
    assert json.loads((tmp_path / "export/deepspeed/ds_config.json").read_text())["zero_optimization"]
    assert status_with(closed(), [*AUTOTUNE, "run", "missing.yaml"], tmp_path) == 2
    assert status_with(closed(), [*AUTOTUNE, "--help"], tmp_path, PYTHONIOENCODING="ascii") == 0


def test_a_command_works_with_streams_that_were_closed_from_the_start(tmp_path):
    def status(*arguments):
        return subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *AUTOTUNE, *arguments], cwd=tmp_path).returncode

    shutil.copy(RECORDED / "result.json", tmp_path)
    assert status("export", ".", "--for", "deepspeed") == 0
    assert (tmp_path / "export/deepspeed/ds_config.json").exists()
    assert status("run", "missing.yaml") == 2


@pytest.mark.parametrize("closed", [closed_pipe, closed_terminal])
def test_the_progress_of_a_python_call_needs_no_reader(tmp_path, closed):
    code = "from autotune.report.progress import Progress; Progress().say('Starting'); open('went on', 'w')"
    assert status_with(closed(), [sys.executable, "-c", code], tmp_path) == 0
    assert (tmp_path / "went on").exists()
