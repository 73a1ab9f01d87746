"""Sweeps, schedules and the service, when their terminal or pipe closes."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import QUICK_JOB, Command, wait_until
from unattended_support import NO_TIME, TOKEN, job_process_of, summary_in, write_sweep

import autotune as api
from autotune.service.state import State


class Attached:
    """This runs a command whose output goes to a real terminal or pipe, which can be closed.

    A "terminal" is the command's controlling one, and sends it SIGHUP as it closes. A "disowned" one sends nothing.
    With "ignoring", the command ignores SIGHUP from its start, as it would under nohup.
    """

    def __init__(self, kind, *arguments, cwd):
        self._ours, theirs = os.pipe() if kind == "pipe" else pty.openpty()
        wrappers = {"terminal": ["setsid", "--ctty"], "ignoring": ["setsid", "--ctty", "env", "--ignore-signal=HUP"]}
        self.process = subprocess.Popen(
            [*wrappers.get(kind, ["setsid"]), sys.executable, "-m", "autotune", *arguments],
            cwd=cwd,
            env=os.environ | TOKEN,
            stdin=subprocess.DEVNULL if kind == "pipe" else theirs,
            stdout=theirs,
            stderr=theirs,
        )
        Command.started.append(self.process)
        os.close(theirs)

    def read(self, pattern):
        shown = ""
        while not re.search(pattern, shown):
            more = os.read(self._ours, 4096)
            assert more, shown
            shown += more.decode()
        return re.search(pattern, shown)

    def close(self):
        os.close(self._ours)


@pytest.mark.parametrize("kind", ["pipe", "disowned"])
def test_a_sweep_outlives_its_terminal_or_pipe(tmp_path, kind):
    write_sweep(tmp_path, {"a": QUICK_JOB | NO_TIME})
    sweep = Attached(kind, "sweep", "night.yaml", cwd=tmp_path)
    sweep.read("Starting 1 jobs")
    sweep.close()
    assert sweep.process.wait(240) == 1
    assert (summary_in(tmp_path).status, summary_in(tmp_path).jobs[0].reason) == ("failed", "the time was up")


def test_a_schedule_outlives_its_pipe_and_saves_on_sighup(tmp_path):
    write_sweep(tmp_path, {"a": QUICK_JOB | NO_TIME}, cron=f"{time.gmtime(time.time() - 60).tm_min} * * * *")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/schedule.json").write_text(json.dumps({"handled": time.time() - 600}))
    schedule = Attached("pipe", "schedule", "night.yaml", "--timezone", "UTC", cwd=tmp_path)
    schedule.read("Starting 1 jobs")
    schedule.close()
    wait_until(lambda: json.loads((tmp_path / "out/schedule.json").read_text())["handled"] > time.time() - 500)
    schedule.process.send_signal(signal.SIGHUP)
    assert (schedule.process.wait(240), summary_in(tmp_path).is_finished) == (130, True)


def test_a_terminal_that_hangs_up_saves_the_sweep_as_sigterm_does(tmp_path):
    write_sweep(tmp_path, {"a": QUICK_JOB})
    sweep = Attached("terminal", "sweep", "night.yaml", cwd=tmp_path)
    sweep.read("has up to")
    sweep.close()
    assert (sweep.process.wait(240), summary_in(tmp_path).status) == (130, "interrupted")
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize("kind", ["pipe", "ignoring"])
def test_the_service_outlives_its_terminal_or_pipe_and_keeps_to_its_longest_time(tmp_path, kind, monkeypatch):
    service = Attached(kind, "serve", "--port", "0", "--max-time", NO_TIME["time"], cwd=tmp_path)
    url, port = service.read(r"at (http://127.0.0.1:(\d+))\s").groups()
    service.close()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"no request at all\r\n\r\n")  # which uvicorn logs
        connection.recv(1)
    monkeypatch.setenv("AUTOTUNE_TOKEN", "token")
    with pytest.raises(api.RunFailed, match="--max-time gives a job at most"):
        api.tune(**QUICK_JOB, server=url, out=tmp_path / "run")
    service.process.terminate()
    assert service.process.wait(240) == 130


def test_a_terminal_that_hangs_up_stops_the_service_though_a_request_hangs(tmp_path):
    service = Attached("terminal", "serve", "--port", "0", "--out", "state", cwd=tmp_path)
    url = service.read(r"at (http://\S+)\s")[1]
    pipe = tmp_path / "state/files/pipe.json"
    os.mkfifo(pipe)
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer token"}, timeout=240) as http:
        id = http.post("/jobs", json=QUICK_JOB).json()["id"]
        job = wait_until(lambda: job_process_of(service.process.pid))
        with ThreadPoolExecutor() as pool:
            hanging = pool.submit(http.post, "/jobs", json=QUICK_JOB | {"base": "pipe.json"})
            with pipe.open("w"):  # which returns once the service has begun to read
                service.close()
                assert service.process.wait(240) == 130
    assert hanging.result().status_code == 503
    assert (State(tmp_path / "state/service.db").task(id).status, job.is_running()) == ("running", False)
