"""Programs that were written for an earlier release still work: its Python API, commands and exit statuses stay."""

import json
import pickle
import signal
import subprocess
import sys

import pytest
from released_support import (
    NO_TIME,
    RELEASED,
    assert_kept,
    command_line,
    describe_commands,
    describe_python_api,
    stored,
)

import autotune


def test_the_python_api_takes_the_same_calls(release):
    assert_kept(describe_python_api(), stored(release, "surface")["python"], "autotune")


def test_a_pickle_finds_the_public_names(release):
    unpickled = pickle.loads((RELEASED / release / "public_names.pickle").read_bytes())
    assert unpickled.keys() >= {"load", "BadInput"}
    assert unpickled == {name: getattr(autotune, name) for name in unpickled}


def test_the_commands_take_the_same_arguments_and_options(release):
    assert_kept(describe_commands(), stored(release, "surface")["commands"], "the help")


def test_an_estimate_has_the_same_fields(warm, release):
    status, output = command_line("estimate", "plan.yaml", "--json")

    assert status == 0
    assert set(stored(release, "surface")["estimate_fields"]) <= json.loads(output).keys()


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (f"run finished.yaml --time {NO_TIME}", 0),
        (f"run job.yaml --time {NO_TIME}", 1),
        ("run job.yaml --precision fp7", 2),
        ("run job.yaml --no-such-option", 2),
        (f"run finished.yaml --seq-len 64 --time {NO_TIME}", 2),  # Its folder holds another job.
    ],
)
def test_a_run_has_the_same_exit_status(release, command, status):
    assert command_line(*command.split())[0] == status


def test_a_plan_exits_3_where_nothing_fits(warm, release):
    """With the least length and batch, the advice on what would fit has little to dry-run."""
    options = "--memory 1MiB --set zero_stage=1 --seq-len 2 --gpus 1 --global-batch 1"
    assert command_line("plan", "plan.yaml", *options.split())[0] == 3


def test_a_command_exits_130_when_it_is_stopped(release):
    command = [sys.executable, "-m", "autotune", "schedule", "sweep.yaml", "--cron", "0 3 29 2 *", "--out", "runs/new"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        process.stderr.readline()  # It has said when its next run is, and now waits.
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130


@pytest.mark.parametrize(
    "now",
    [{"knobs": {}, "speeds": [1.0]}, {"knobs": {"a": 2}, "speeds": [1.0]}, {"knobs": {"a": 1}, "speeds": [1.01]}],
)
def test_the_comparison_allows_an_addition_but_no_loss_or_change(now):
    before = {"knobs": {"a": 1}, "speeds": [1.0]}
    assert_kept({"knobs": {"a": 1, "b": 2}, "speeds": [1.0], "notes": []}, before)
    with pytest.raises(AssertionError):
        assert_kept(now, before)
