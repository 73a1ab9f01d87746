"""Sweeps, the service and its client with nobody there: deadlines, signals and proxies.

A job whose base config is a named pipe hangs as it reads its input, and one with no time ends at once. So no test here
waits for ranks.
"""

import contextlib
import http.server
import json
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import QUICK_JOB, Command, autotune, finished_run, wait_until
from unattended_support import TOKEN, job_process_of, summary_in, write_sweep

import autotune as api
from autotune.inputs.http_client import is_loopback
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.inputs.sweep import Sweep
from autotune.report.sweep import sweep_text
from autotune.service import shares, webhook
from autotune.service import sweep as sweep_module
from autotune.service.job_process import Ended, run_job
from autotune.service.queue_runner import QueueRunner
from autotune.service.state import State
from autotune.service.sweep import SweepRun
from autotune.service.time_limit import TimeLimit
from autotune.spec.outcome import Outcome
from autotune.spec.stop import TIME_UP, StopCause
from autotune.spec.sweep_summary import SweepSummary
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder
from autotune.tuning import remote_run

BAD_JOB = {"model": "./nowhere"}
PROXY_VARIABLES = ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")


@pytest.fixture
def hanging_job(tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    return QUICK_JOB | {"base": str(tmp_path / "pipe.json")}


@pytest.fixture
def silent():
    """A server that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(240)
        yield listener


@contextlib.contextmanager
def answering(content):
    """Gives the URL of a server that answers every request with this JSON, and the list of the requests' paths."""
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def has_pending_sigterm(process):
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        pending = int(re.search(r"ShdPnd:\s*(\w+)", status.read())[1], 16)
    return pending >> (signal.SIGTERM - 1) & 1


def test_a_job_that_does_not_end_gets_sigterm_and_then_a_kill(tmp_path, hanging_job):
    limit = TimeLimit(time.time() + 1, grace=4)
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(run_job, hanging_job, tmp_path / "run", tmp_path / "log", threading.Event(), limit)
        process = wait_until(lambda: job_process_of(os.getpid()))
        process.suspend()
        wait_until(lambda: has_pending_sigterm(process))
        assert time.time() >= limit.terminate_at
        assert ended.result() == Ended(None, TIME_UP.text, cause=StopCause.TIME_UP)
    assert (time.time() >= limit.kill_at, process.is_running()) == (True, False)


@pytest.mark.parametrize(
    ("own_time", "max_seconds", "reason"),
    [
        ("30m", 7200, "the time was up"),
        ("9h", 1800, "the time was up (this service's --max-time gives a job at most 30m00s)"),
    ],
)
def test_a_restart_of_the_service_does_not_give_a_job_its_time_anew(tmp_path, own_time, max_seconds, reason):
    state = State(tmp_path / "service.db")
    id = state.submit("job", "a", QUICK_JOB | {"time": own_time}).id
    state._change("UPDATE tasks SET status = 'running', started_at = ?", time.time() - 3600)
    (tmp_path / "jobs" / id).mkdir(parents=True)
    (tmp_path / "jobs" / id / "time_spent.json").write_text('{"seconds": 3600}')

    with QueueRunner(state, tmp_path, {}, max_seconds).working():
        wait_until(lambda: state.task(id).ended_at)

    assert state.task(id).reason == RunFolder(tmp_path / "jobs" / id).outcome().reason == reason
    assert not (tmp_path / "jobs" / id / "logs/ray.log").exists()


def test_a_service_that_was_down_gives_a_job_the_rest_of_its_time(tmp_path, monkeypatch):
    state = State(tmp_path / "service.db")
    id = state.submit("job", "a", QUICK_JOB | {"time": "30m"}).id
    state._change("UPDATE tasks SET status = 'running', started_at = ?", time.time() - 3600)
    (tmp_path / "jobs" / id).mkdir(parents=True)
    spent = tmp_path / "jobs" / id / "time_spent.json"
    spent.write_text('{"seconds": 600}')
    left = []

    def run_job(content, folder, log, stop, limit, service_folder):
        left.append(limit.ends_at - time.time())
        return Ended(None, "done")

    monkeypatch.setattr("autotune.service.queue_runner.run_job", run_job)
    with QueueRunner(state, tmp_path, {}).working():
        wait_until(lambda: state.task(id).ended_at)
    assert left == [pytest.approx(1200, abs=60)]
    assert json.loads(spent.read_text())["seconds"] > 600


class Pretend:
    """This stands in for the clock and for jobs, each of which needs `needed` seconds for an answer and spends all."""

    def __init__(self, monkeypatch, needed):
        self.now, self.needed, self.shares = time.time(), needed, []
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(sweep_module, "run_job", self.run_job)

    def run_job(self, content, folder, log, stop, limit, echo, service_folder):
        share = limit.kill_at - self.now
        self.shares.append(round(share))
        self.now = limit.kill_at
        if share < self.needed:
            return Ended(None, TIME_UP.text, cause=StopCause.TIME_UP)
        return Ended(Outcome(status="ok", **TIME_UP.fields()))


def pretended_sweep(folder, count, seconds, said=None, **options):
    sweep = Sweep(name="night", jobs={f"job{number}": QUICK_JOB for number in range(count)}, seconds=seconds)
    return SweepRun(sweep, SweepFolder(folder), threading.Event(), said, **options).execute()


@pytest.mark.parametrize(
    ("count", "seconds", "needed", "first_shares", "answers"),
    [(200, 60, 30, [55], 1), (20, 605, 30, [60, 60, 60], 10), (20, 1205, 200, [60, 127, 338, 338], 3)],
)
def test_a_sweep_with_too_little_time_answers_as_many_as_it_can(
    tmp_path, monkeypatch, count, seconds, needed, first_shares, answers
):
    jobs = Pretend(monkeypatch, needed)
    summary = pretended_sweep(tmp_path, count, seconds)
    assert jobs.shares[: len(first_shares)] == first_shares
    assert sum(job.has_answer for job in summary.jobs) == answers
    assert summary.ended_at <= summary.deadline
    assert f" to job{count - 1} (" in sweep_text(summary).splitlines()[-1]


def test_too_little_time_is_said_before_the_first_job_starts(tmp_path, monkeypatch):
    Pretend(monkeypatch, needed=30)
    said = []
    summary = pretended_sweep(tmp_path, 5, 150, said.append)
    warning = (
        "2m30s is too little for 5 jobs, since a job needs 1m00s or more for an answer. They run in order, "
        "and there is time for about 2. Give the sweep at least 5m00s, or fewer jobs."
    )
    assert (said[1], summary.notes) == (f"Warning: {warning}", [warning])
    assert shares.shortage(150, [10] * 5) is None


def test_a_sweeps_job_keeps_to_the_longest_time_over_all_its_turns(tmp_path, monkeypatch):
    jobs = Pretend(monkeypatch, needed=1000)
    SweepFolder(tmp_path).save(
        SweepSummary(
            name="night", status="interrupted", started_at=1, deadline=2, jobs=[{"name": "job0", "seconds": 200}]
        )
    )
    summary = pretended_sweep(tmp_path, 2, 3600, max_job_seconds=300)
    assert jobs.shares == [100, 300]
    assert summary.jobs[0].reason == "the time was up (this service's --max-time gives a job at most 5m00s)"


def test_a_sweeps_time_holds_while_it_reads_inputs_and_calls_its_webhook(tmp_path, hanging_job, silent, monkeypatch):
    monkeypatch.setattr(webhook, "_MIN_SECONDS", 0.5)
    sweep = Sweep(name="night", jobs={"a": hanging_job}, seconds=2, webhook=url_of(silent))
    summary = SweepRun(sweep, SweepFolder(tmp_path / "out"), threading.Event()).execute()
    assert summary.jobs[0].reason == "The time was up while its files were being read."
    assert "failed once (it did not answer in time)" in summary.notes[0]


def test_sigterm_ends_a_sweep_that_is_reading_inputs(tmp_path, hanging_job):
    write_sweep(tmp_path, {"a": hanging_job}, time="9h")
    sweep = Command("sweep", "night.yaml", cwd=tmp_path)
    wait_until(lambda: "Starting 1 jobs" in sweep.stderr)
    sweep.process.terminate()
    assert (sweep.finish().status, summary_in(tmp_path).status) == (130, "interrupted")


def test_a_sweep_that_is_stopped_in_its_webhook_sends_it_when_resumed_and_through_no_proxy(
    tmp_path, silent, monkeypatch
):
    def sweep_to(url, stop):
        sweep = Sweep(name="night", jobs={"a": BAD_JOB}, seconds=1200, webhook=url)
        return SweepRun(sweep, SweepFolder(tmp_path), stop).execute()

    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(sweep_to, url_of(silent), stop)
        with silent.accept()[0]:
            stop.set()
            assert stopped.result().status == "interrupted"
    with answering({}) as (url, calls), answering({}) as (proxy, proxied):
        use_proxy(monkeypatch, proxy)
        resumed = sweep_to(f"{url}/hook", threading.Event())
    assert (resumed.started_at, resumed.notes, calls, proxied) == (stopped.result().started_at, [], ["/hook"], [])


def use_proxy(monkeypatch, proxy):
    for name in PROXY_VARIABLES:
        monkeypatch.setenv(name, proxy)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)


def test_which_hosts_are_loopback():
    assert all(map(is_loopback, ["localhost", "LocalHost.", "a.localhost", "127.0.1.1", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["", "example.com", "localhost.example.com", "192.0.2.1"]))


@pytest.fixture
def impatient_client(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_TOKEN", "token")
    monkeypatch.setattr(remote_run, "_SECONDS_TO_ANSWER_WHEN_LATE", 1)


def test_a_clients_time_holds_while_it_uploads(tmp_path, silent, impatient_client):
    with pytest.raises(api.RunFailed, match=r"The time was up while waiting for .* may not have arrived"):
        api.tune(**QUICK_JOB, time="0.5s", server=url_of(silent), out=tmp_path)


def test_a_clients_time_counts_from_its_jobs_turn(tmp_path, impatient_client, monkeypatch):
    monkeypatch.setattr(remote_run, "_SECONDS_TO_WIND_UP", 0)
    use_proxy(monkeypatch, "socks9://127.0.0.1")  # on which any client that reads it fails
    task = {"id": "a1", "status": "queued", "latest": [], "ended_at": None}
    with answering(task) as (url, calls):
        threading.Timer(3, task.update, [{"status": "running"}]).start()
        for _ in range(2):
            with pytest.raises(api.RunFailed, match="run the same command to go on watching"):
                api.tune(**QUICK_JOB, time="0.1s", server=url, out=tmp_path)
            assert task["status"] == "running"
    assert (calls[0], set(calls[1:])) == ("/jobs", {"/jobs/a1"})


def test_a_poorer_answer_from_the_service_does_not_replace_the_folders(tmp_path, impatient_client):
    finished = finished_run(tmp_path / "run")
    (tmp_path / "run/trials/0000").mkdir(parents=True)
    identity = Inputs.read(read_job(None, QUICK_JOB)).identity()
    (tmp_path / "run/job.json").write_text(json.dumps({"format": 1, "job": identity}))
    # This serves as the answer about the job, and as its result.
    failed = {"id": "a1", "status": "failed", "reason": "Ray failed", "latest": [], "ended_at": 1, "has_report": True}
    with answering(failed) as (url, _):
        again = api.tune(**QUICK_JOB, server=url, out=tmp_path / "run")
    assert again.ds_config == api.load(tmp_path / "run").ds_config == finished.ds_config


def test_sigterm_ends_a_client_whose_server_is_silent(tmp_path, silent):
    (tmp_path / "job.yaml").write_text(json.dumps(QUICK_JOB))
    client = Command("run", "job.yaml", "--server", url_of(silent), cwd=tmp_path, environment=TOKEN)
    with silent.accept()[0]:
        client.process.terminate()
        assert (client.finish().status, "has not answered in time" in client.stderr) == (130, True)


def test_a_longest_time_without_a_unit_is_refused(tmp_path):
    refused = autotune("serve", "--max-time", "30", cwd=tmp_path)
    assert (refused.status, "--max-time: '30' has no unit" in refused.stderr) == (2, True)
