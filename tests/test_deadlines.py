"""A deadline, a signal and a closed terminal reach a command in every phase, and it saves what it has."""

import contextlib
import json
import os
import platform
import pty
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from released_support import NO_TIME, command_line, read_json
from support import TINY_JOB, Command, make_space, wait_until

import autotune
from autotune.launch.estimator import Estimator
from autotune.search.advisor import Advisor
from autotune.search.budget import Budget, Stopped
from autotune.spec.estimate import NoEstimate
from autotune.store.run_folder import RunFolder
from autotune.tuning.stored_runner import StoredRunner

RESUME = ("run", "killed.yaml", "--json")
# This makes its standard input its controlling terminal, as a login does, and then becomes the command.
IN_A_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execvp(sys.argv[1], sys.argv[1:])"
)


def hanging_python(folder, answers_first=False):
    """Gives an interpreter that leaves its pid in `hanging` and hangs: at once, or only as a worker."""
    path = Path(folder, "python").absolute()
    versions = {"python": platform.python_version(), "torch": "", "deepspeed": "", "transformers": ""}
    lines = ["#!/bin/sh", "echo $$ > hanging", "exec sleep 1000"]
    if answers_first:
        lines.insert(1, f"""[ "$1" = -c ] && echo '{json.dumps([str(path), "elsewhere", versions])}' && exit""")
    path.write_text("\n".join(lines))
    path.chmod(0o755)
    return str(path)


def hanging_process():
    return psutil.Process(int(wait_until(lambda: Path("hanging").exists() and Path("hanging").read_text())))


@pytest.fixture
def hanging_run(release):
    """Makes the killed run hang when it resumes."""
    path = Path("runs/killed/setup.json")
    path.write_text(json.dumps(read_json(path) | {"python": hanging_python(".")}))


@contextlib.contextmanager
def in_a_terminal(*words):
    window, terminal = pty.openpty()
    command = [sys.executable, "-c", IN_A_TERMINAL, *words]
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, start_new_session=True)
    os.close(terminal)
    try:
        yield process, window
    finally:
        process.kill()
        process.wait()


def test_the_sighup_of_a_closed_terminal_saves_the_run(hanging_run):
    with in_a_terminal(sys.executable, "-m", "autotune", *RESUME) as (process, window):
        hanging = hanging_process()
        os.close(window)
        assert process.wait(100) == 130
    result = read_json("runs/killed/result.json")
    assert (result["reason"], result["best"]["number"]) == ("it was interrupted by SIGHUP", 0)
    assert Path("runs/killed/report.html").exists()
    assert not hanging.is_running()


def test_with_sighup_ignored_a_run_outlives_its_terminal_until_sigterm(hanging_run):
    ignoring = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh"]  # as nohup does, but the output stays on the terminal
    with in_a_terminal(*ignoring, sys.executable, "-m", "autotune", *RESUME) as (process, window):
        hanging_process()
        os.close(window)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        process.terminate()
        assert process.wait(100) == 130
    assert read_json("runs/killed/result.json")["reason"] == "it was interrupted by SIGTERM"


def test_a_python_call_saves_on_sighup_and_then_dies_of_it(hanging_run):
    command = Command(cwd=Path.cwd(), program=("-c", "import autotune; autotune.tune('killed.yaml')"))
    hanging_process()
    command.process.send_signal(signal.SIGHUP)
    assert command.finish().status == -signal.SIGHUP
    assert read_json("runs/killed/result.json")["status"] == "interrupted"


def test_the_time_holds_while_an_interpreter_hangs(hanging_run):
    result = autotune.tune("killed.yaml", time="1s", quiet=True).to_dict()
    assert (result["status"], result["stop_causes"]) == ("ok", ["time_up"])


@pytest.mark.parametrize("answers_first", [False, True])
@pytest.mark.parametrize("call", [autotune.plan, autotune.estimate])
def test_the_time_holds_before_the_first_dry_run(tmp_path, monkeypatch, call, answers_first):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(autotune.RunFailed, match="The time was up"):
        call(**TINY_JOB, python=hanging_python(".", answers_first), time="1s")
    assert [child for child in psutil.Process().children() if child.name() == "sleep"] == []


def test_sigterm_ends_an_estimate_whose_worker_hangs(release):
    command = Command("estimate", "plan.yaml", "--python", hanging_python(".", answers_first=True), cwd=Path.cwd())
    hanging_process()
    command.process.terminate()
    assert (command.finish().status, "Traceback" in command.stderr, command.processes()) == (130, False, [])


def test_the_time_and_sigterm_hold_while_the_hub_hangs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(100)
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        stopped = Command("run", "--model", "some/model", cwd=tmp_path, environment=environment)
        with hub.accept()[0]:
            stopped.process.terminate()
            assert (stopped.finish().status, "Traceback" in stopped.stderr) == (130, False)
        timed = [
            Command(name, "--model", "some/model", "--time", "1s", cwd=tmp_path, environment=environment)
            for name in ("run", "plan")
        ]
        for command in timed:
            assert command.finish().status == 1
            assert "The time was up before the job's files were read" in command.stderr


def test_the_time_counts_from_the_commands_start():
    assert Budget(None, 100, clock=lambda: 60, started=10).seconds_left == 47


def test_going_through_a_space_can_be_stopped(monkeypatch):
    space, looked_at = make_space(), []
    budget = Budget(None, 1003, clock=lambda: len(looked_at))
    advisor = Advisor(space, lambda *_: NoEstimate("no"), lambda: 0, check=budget.check)
    monkeypatch.setattr(space, "why_not", lambda candidate: looked_at.append(candidate) or "none can run")
    with pytest.raises(Stopped):
        advisor.propose(may_converge=False, is_late=False)
    assert len(looked_at) == 1000


def test_a_stopped_run_gives_up_on_a_trial_that_does_not_end(tmp_path, monkeypatch):
    class DeafPool:
        running = 1

        def cancel(self):
            pass

        def wait(self, seconds):
            waits.append(seconds)

    waits = []
    monkeypatch.setattr(time, "monotonic", lambda: sum(waits))
    budget = Budget(None, None)
    budget.signal = signal.SIGTERM
    assert StoredRunner(DeafPool(), RunFolder(tmp_path), None, budget.is_overdue).cancel() == []
    assert sum(waits) == pytest.approx(5, abs=0.3)


def test_an_interrupted_plan_saves_what_it_has_found(warm, release, monkeypatch):
    dry_run = Estimator.__call__

    def dry_run_and_interrupt(*arguments):
        estimate = dry_run(*arguments)
        os.kill(os.getpid(), signal.SIGTERM)
        return estimate

    monkeypatch.setattr(Estimator, "__call__", dry_run_and_interrupt)
    status, printed = command_line("plan", "plan.yaml", "--out", "plan")

    plan = read_json("plan/plan.json")
    assert (status, plan["status"]) == (130, "ok")
    assert "cut short, because it was interrupted by SIGTERM" in printed
    assert read_json("plan/planned_ds_config.json") == plan["shortlist"][0]["ds_config"]


def test_a_run_whose_terminal_has_gone_ends_as_it_would_have(release):
    window, terminal = pty.openpty()
    os.close(window)
    command = [sys.executable, "-m", "autotune", *RESUME, "--time", NO_TIME]
    status = subprocess.run(command, stdin=terminal, stdout=terminal, stderr=terminal).returncode
    os.close(terminal)
    assert (status, read_json("runs/killed/result.json")["status"]) == (0, "ok")
