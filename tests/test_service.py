"""A real service, used over HTTP, by `run --server`, and in a browser."""

import json
import re
import shutil
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from page_support import assert_reads_well
from playwright.sync_api import expect
from support import QUICK_JOB, SHALLOW, TINY, Command, autotune, ranks_among, wait_until

import autotune as api
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import parse_job
from autotune.inputs.transport import pack_job, unpack_job
from autotune.service.admission import Admission
from autotune.service.state import MAX_WAITING, State


class Service:
    def __init__(self, folder):
        self.folder, self.port = folder, 0
        self.start()

    def start(self):
        self.command = Command("serve", "--port", self.port, "--out", "state", cwd=self.folder)
        self.token = wait_until(lambda: re.search(r"Token: (\S+)\n", self.command.stdout))[1]
        self.url, self.port = re.search(r"at (http://127.0.0.1:(\d+))", self.command.stdout).groups()
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {self.token}"}, timeout=60)

    def kill(self):
        self.command.process.kill()
        self.command.finish()
        wait_until(lambda: not self.command.processes(), seconds=20)

    def submit(self, route="/jobs", **job):
        return self.http.post(route, json=QUICK_JOB | job)

    def ended(self, path):
        return wait_until(lambda: (task := self.http.get(path).json())["ended_at"] and task)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    started = Service(tmp_path_factory.mktemp("service"))
    yield started
    started.command.process.terminate()
    assert "Traceback" not in started.command.finish().stderr
    wait_until(lambda: not started.command.processes(), seconds=20)


def test_everything_but_the_front_door_needs_the_token(service):
    assert httpx.get(f"{service.url}/health").json() == {"status": "ok"}
    paths = httpx.get(f"{service.url}/openapi.json").json()["paths"]
    assert {"/jobs", "/jobs/{id}", "/jobs/{id}/ds_config", "/sweeps", "/schedules"} <= paths.keys()
    with httpx.Client(base_url=service.url, headers={"Authorization": "Bearer wrong"}) as stranger:
        for path in paths.keys() - {"/health"}:
            assert {stranger.request(method, path).status_code for method in paths[path]} == {401}
    assert (service.folder / "state/token").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("job", "status", "words"),
    [
        ({"model": None, "command": ["python", "train.py"]}, 403, "--allow-code"),
        ({"python": "/usr/bin/python3"}, 403, "--allow-code"),
        ({"factory": {"pickled": ""}}, 403, "--allow-code"),
        ({"model": TINY | {"auto_map": {"AutoModel": "a.B"}}}, 403, "--allow-code"),
        ({"model": "../.."}, 403, "outside the service's files"),
        ({"base": "../service.db"}, 403, "outside the service's files"),
        ({"space": "link"}, 403, "outside the service's files"),
        ({"base": {"deepspeed_config": {"deepspeed_config_file": "../token"}}}, 403, "cannot name a path"),
        ({"base": {"flops_profiler": {"enabled": True, "output_file": "../x"}}}, 403, "cannot name a path"),
        ({"base": {"zero_optimization": {"offload_param": {"nvme_path": ".."}}}}, 403, "cannot name a path"),
        *(({key: "x"}, 403, "cannot choose this") for key in ("out", "nvme_path", "ray_address", "warm_start")),
        ({"seq_lne": 8}, 422, "Did you mean 'seq_len'"),
        ({"model": {"model_type": "x" * (5 << 20)}}, 413, "larger than 4.00 MiB"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_refused(service, job, status, words):
    if not (link := service.folder / "state/files/link").is_symlink():
        link.symlink_to(service.folder / "state/token")
    answer = service.submit(**job)
    assert (answer.status_code, words in answer.json()["detail"]) == (status, True), answer.text


@pytest.mark.parametrize("body", [b"", b"[1]", b"{", b"\xff\xfe\x00", b"[" * 9999, b'{"model": "\\ud800"}', b"1: 2"])
def test_nonsense_is_no_server_error(service, body):
    assert {service.http.post(route, content=body).status_code for route in ("/jobs", "/sweeps")} <= {403, 422}


def test_a_sweep_is_held_to_the_same_rules(service):
    def refusal(**sweep):
        return service.http.post("/sweeps", json={"time": "1m", "jobs": [{"name": "a"} | QUICK_JOB]} | sweep).json()

    assert "--webhook-host 127.0.0.1" in refusal(webhook=service.url)["detail"]
    assert "job a: base: '../token' is outside" in refusal(defaults={"base": "../token"})["detail"]
    assert "reads no job files" in refusal(jobs=["../token"])["detail"]


def test_a_kernel_from_the_hub_is_never_loaded():
    job = QUICK_JOB | {"model": TINY | {"_attn_implementation_internal": "someone/kernel"}}
    assert Inputs.read(parse_job(job)).model == TINY


def test_with_allow_code_a_factory_travels_whole():
    local = Inputs.read(parse_job({"model": lambda: None, "batches": lambda size: None}))
    _, stored = Admission(allow_code=True).job(json.loads(json.dumps(pack_job(local))))
    assert Inputs.read(unpack_job(stored)).factory == local.factory


def test_a_job_outlives_its_server_and_its_client_gets_the_result(service, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(QUICK_JOB | {"base": "ds.json"}))
    (tmp_path / "ds.json").write_text('{"gradient_clipping": 0.5}')
    options = {"cwd": tmp_path, "environment": {"AUTOTUNE_TOKEN": service.token}}
    client = Command("run", "job.yaml", "--server", service.url, "--out", "run", "--json", **options)
    first = wait_until(lambda: next(service.folder.glob("state/jobs/*/trials/0000/record.json"), None))
    saved, waiting = first.read_bytes(), service.submit().json()
    wait_until(lambda: ranks_among(service.command.processes()))
    service.kill()
    service.start()
    assert service.http.get(f"/jobs/{waiting['id']}/ds_config").status_code == 409
    assert service.http.post(f"/jobs/{waiting['id']}/cancel").json()["status"] == "cancelled"
    assert client.finish().status == 0, client.stderr
    assert (len(client.json["trials"]), first.read_bytes()) == (1, saved)
    config = service.http.get(f"/jobs/{first.parents[2].name}/ds_config").json()
    assert config == api.load(tmp_path / "run").ds_config
    assert config["gradient_clipping"] == 0.5
    assert (tmp_path / "run/trials/0000/record.json").read_bytes() == saved


def test_bad_input_that_only_the_model_shows_is_still_bad_input(service, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_TOKEN", service.token)
    with pytest.raises(api.BadInput, match="Did you mean 'llama'"):
        api.tune(**QUICK_JOB | {"model": {"model_type": "lama"}}, server=service.url, out=tmp_path)


def test_a_client_with_the_wrong_token(service, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_TOKEN", "wrong")
    with pytest.raises(api.BadInput, match="token is missing or wrong"):
        api.tune(**QUICK_JOB, server=service.url, out=tmp_path)


def test_the_page_submits_watches_estimates_and_opens_a_result(service, page):
    model = service.folder / "state/files/<i>tiny"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(SHALLOW))
    page.goto(f"{service.url}/#token={service.token}")
    page.get_by_role("link", name="New job").first.click()
    job = QUICK_JOB | {
        "model": "<i>tiny",
        "trials": 500,
        "time": "20m",
        "space": "quick",
        "gpus": 2,
        "global_batch": 4,
    }
    page.fill("#text", json.dumps(job | {"memory": "1GiB"}))
    page.get_by_role("button", name="Submit the job").click()
    expect(page.locator("h1")).to_have_text("<i>tiny Running")
    expect(page.locator("#standing")).to_contain_text(
        re.compile(r"Searching\. About .* left.*fastest"), timeout=120_000
    )

    page.get_by_role("link", name="New job").click()
    page.fill("#text", json.dumps({"model": SHALLOW, "gpu": "128xH100", "seq_len": 32}))
    page.get_by_role("button", name="Estimate").click()
    expect(page.locator("#estimate h2")).to_contain_text("Should fit", timeout=140_000)
    for width in (390, 1280):  # with one estimate, since each starts torch
        page.set_viewport_size({"width": width, "height": 844})
        assert_reads_well(page)
    page.get_by_label("seq_len", exact=True).fill("256")
    expect(page.get_by_text("edited since this estimate")).to_be_visible()
    page.go_back()
    expect(page.locator("h1")).to_have_text("<i>tiny Running")

    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Cancel this job").click()
    expect(page.locator("#answer h2")).to_contain_text("Best config so far", timeout=60_000)
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Open the report").click()
    expect(popup.value.locator("h1")).to_have_text(page.locator("#answer h2").inner_text())
    logs = popup.value.locator("a[href$='.log']").evaluate_all("links => links.map(link => link.href)")
    assert {httpx.get(address).status_code for address in logs} == {200}
    with page.expect_download() as download:
        page.get_by_role("button", name="Download ds_config.json").click()
    assert json.loads(download.value.path().read_text())["train_batch_size"] == 4
    assert page.locator("i").count() == 0


def test_a_stored_schedule_starts_its_sweep_once(service):
    sweep = {"name": "nightly", "time": "20m", "timezone": "UTC", "jobs": [{"name": "a"} | QUICK_JOB]}
    schedule = service.http.post("/schedules", json=sweep | {"cron": f"{time.gmtime(time.time() - 60).tm_min} * * * *"})
    with sqlite3.connect(service.folder / "state/service.db") as database:
        database.execute("UPDATE schedules SET handled = handled - 600")
    (task,) = wait_until(lambda: service.http.get("/sweeps").json())
    wait_until(lambda: service.http.get(f"/sweeps/{task['id']}").json()["running_job"] == "a")
    assert service.http.get(f"/sweeps/{task['id']}/jobs/a").json()["status"] == "running"
    service.http.delete(f"/sweeps/{task['id']}")
    ended = service.ended(f"/sweeps/{task['id']}")
    assert (ended["status"], ended["schedule"]) == ("cancelled", schedule.json()["id"])
    assert service.http.get(f"/sweeps/{task['id']}/result").json()["status"] == "interrupted"
    assert len(service.http.get("/sweeps").json()) == 1
    assert service.http.delete(f"/schedules/{ended['schedule']}").status_code == 204


def test_a_port_or_a_folder_in_use(service, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as held:
        refused = autotune("serve", "--port", held.getsockname()[1], cwd=tmp_path)
    assert (refused.status, "Address already in use). Give another --port" in refused.stderr) == (2, True)
    assert "another service is using" in autotune("serve", "--out", service.folder / "state", cwd=tmp_path).stderr


# This is the last to use the service, which goes on to run the jobs in its queue.
def test_twenty_clients_at_once_fill_the_queue_and_get_no_server_error(service):
    def client(_):
        with httpx.Client(base_url=service.url, headers=service.http.headers, timeout=60) as http:
            submitted = [http.post("/jobs", json=QUICK_JOB) for _ in range(6)]
            ids = [answer.json()["id"] for answer in submitted if answer.is_success]
            polled = [http.get(path) for id in ids for path in (f"/jobs/{id}", "/jobs")]
            return ids, {answer.status_code for answer in submitted + polled}

    with ThreadPoolExecutor(20) as pool:
        ids, statuses = zip(*pool.map(client, range(20)), strict=True)
    accepted = [id for some in ids for id in some]
    assert set().union(*statuses) == {200, 201, 429}
    assert MAX_WAITING <= len(set(accepted)) == len(accepted) <= MAX_WAITING + 1
    assert set(accepted) <= {task["id"] for task in service.http.get("/jobs?limit=1000").json()}


def test_a_full_disk_refuses_a_job_and_keeps_the_queue(tmp_path):
    state = State(tmp_path / "service.db")
    kept = state.submit("job", "kept", QUICK_JOB)
    state._database.execute("PRAGMA max_page_count = 1")  # SQLite's own way to be out of room
    with pytest.raises(sqlite3.OperationalError, match="disk is full"):
        state.submit("job", "large", {"text": "x" * 100_000})
    assert State(shutil.copy(tmp_path / "service.db", tmp_path / "again.db")).tasks("job", 10, 0) == [kept]
