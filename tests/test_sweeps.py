"""One real sweep: killed, resumed, and then repeated by its schedule."""

import csv
import datetime
import http.server
import json
import shutil
import socket
import threading
import time

import pytest
import yaml
from support import QUICK_JOB, Command, autotune, wait_until

from autotune.inputs.sweep import Sweep
from autotune.service.job_process import run_job
from autotune.service.sweep import SweepRun
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.store.sweep_folder import SweepFolder

JOBS = [{"name": "a"}, {"name": "missing", "model": "./nowhere"}, {"name": "b", "memory": "100KB"}]


@pytest.fixture(scope="module")
def dead_port():
    with socket.socket() as held:  # bound and not listening, so nothing else can answer there
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def listener():
    received = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if len(received) == 1 else 204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", received
        server.shutdown()


def write_sweep(folder, **keys):
    (folder / "night.yaml").write_text(yaml.safe_dump({"time": "20m", "defaults": QUICK_JOB, "jobs": JOBS} | keys))


def records(folder):
    return {path: path.read_bytes() for path in folder.glob("*/trials/*/record.json")}


@pytest.fixture(scope="module")
def swept(tmp_path_factory, dead_port):
    folder = tmp_path_factory.mktemp("sweep")
    write_sweep(folder, webhook=f"http://127.0.0.1:{dead_port}/secret")
    killed = Command("sweep", "night.yaml", "--out", "out", cwd=folder)
    wait_until(lambda: (folder / "out/b").exists())
    killed.process.kill()
    killed.finish()
    wait_until(lambda: not killed.processes(), seconds=20)
    before = records(folder / "out")
    done = autotune("sweep", "night.yaml", "--out", "out", "--json", cwd=folder)
    done.folder, done.records_before = folder, before
    return done


def test_a_killed_sweep_resumes_and_a_failed_job_stops_no_other(swept):
    assert swept.status == 1, swept.stderr
    assert [job["status"] for job in swept.json["jobs"]] == ["ok", "failed", "nothing_fits"]
    assert "there is no folder './nowhere'" in swept.json["jobs"][1]["reason"]
    assert swept.records_before
    assert {path: text for path, text in records(swept.folder / "out").items() if "/a/" in str(path)} == (
        swept.records_before
    )
    assert swept.processes() == []


def test_the_summary_is_saved_though_the_webhook_is_dead(swept):
    out = swept.folder / "out"
    assert json.loads((out / "summary.json").read_text()) == swept.json
    with (out / "summary.csv").open() as table:
        assert [row["name"] for row in csv.DictReader(table)] == ["a", "missing", "b"]
    assert (out / "a/ds_config.json").exists()
    assert "The webhook at 127.0.0.1 failed 3 times" in swept.json["notes"][0]
    assert "secret" not in swept.stdout + swept.stderr


def test_a_schedule_repeats_the_sweep_and_says_what_changed(swept, listener):
    (url, received), out = listener, swept.folder / "out"
    last = swept.json
    last["jobs"][0]["versions"]["deepspeed"] = "0.1.0"
    (out / "summary.json").write_text(json.dumps(last))
    started = time.gmtime(time.time() - 60)
    write_sweep(swept.folder, jobs=JOBS[:1], webhook=url, timezone="UTC", cron=f"{started.tm_min} * * * *")
    (out / "schedule.json").write_text(json.dumps({"handled": time.time() - 2 * 3600}))  # it was down for two hours
    schedule = Command("schedule", "night.yaml", "--out", "out", cwd=swept.folder)
    wait_until(lambda: (out / "history").exists())
    overlapping = autotune("sweep", "night.yaml", "--out", "out", cwd=swept.folder)
    assert (overlapping.status, "another sweep is using" in overlapping.stderr) == (2, True)
    wait_until(lambda: "The next run is from" in schedule.stderr)
    schedule.process.terminate()
    assert schedule.finish().status == 130
    assert "was missed, and is not made up" in schedule.stderr
    assert "since the last run: " in schedule.stdout
    assert "versions that differ: deepspeed 0.1.0 -> 0." in schedule.stdout
    assert received[1]["text"].startswith("Sweep night: 1 of 1 job has an answer")
    assert (out / received[1]["last_run"] / "b/result.json").exists()
    assert received[1]["deadline"] <= time.time() + 19 * 60  # a late start does not move the window's end


def test_the_devices_are_free_by_the_deadline(tmp_path):
    write_sweep(tmp_path, jobs=JOBS[:1])
    done = autotune("sweep", "night.yaml", "--time", "3s", "--json", cwd=tmp_path)
    assert (done.status, done.json["jobs"][0]["reason"]) == (1, "the time was up")
    wait_until(lambda: not done.processes(), seconds=20)


def test_a_restart_after_until_answers_from_the_records_and_takes_no_device(swept, tmp_path):
    folder, now = SweepFolder(tmp_path), time.time() // 60 * 60
    shutil.copytree(swept.folder / "out/a", tmp_path / "a", ignore=shutil.ignore_patterns("result.json", "logs"))
    job = swept.json["jobs"][0]["job"]
    until = datetime.datetime.fromtimestamp(now - 60).time()
    cut_off = {"name": "night", "status": "running", "started_at": now - 3600, "deadline": now - 60}
    folder.save(SweepSummary(**cut_off, jobs=[JobSummary(name="a", job=job), JobSummary(name="b")]))
    summary = SweepRun(Sweep(name="night", jobs={"a": job}, until=until), folder, threading.Event()).execute()
    assert ([job.status for job in summary.jobs], summary.deadline) == (["ok", "failed"], now - 60)
    assert not (tmp_path / "a/logs/ray.log").exists()


def test_a_new_until_lets_an_unfinished_sweep_go_on(tmp_path):
    folder, now, stop = SweepFolder(tmp_path), time.time(), threading.Event()
    folder.save(SweepSummary(name="night", status="running", started_at=now - 7200, deadline=now - 3600, jobs=[]))
    stop.set()
    script = {"command": ["python", __file__], "scripts": ""}  # as the service stores one
    sweep = Sweep(name="night", jobs={"a": script}, until=datetime.datetime.fromtimestamp(now + 3600).time())
    summary = SweepRun(sweep, folder, stop).execute()
    assert (summary.started_at, summary.deadline > now, summary.jobs[0].status) == (now - 7200, True, "waiting")


def test_a_large_job_reaches_its_process(tmp_path):
    ended = run_job({"model": {"padding": "x" * 500_000}}, tmp_path, tmp_path / "log", threading.Event())
    assert "has no 'model_type'" in ended.error
