"""Today's service opens the folder of an earlier release's service, and keeps its routes and its job schema."""

import io
import types
import zipfile

import jsonschema
import pytest
from released_support import (
    RELEASES,
    assert_kept,
    copy_project,
    describe_routes,
    job_schema_in,
    read_json,
    serving,
    stored,
    wait_until,
)

# Each form that a value of some key may take. Every key is tried with all of them.
VALUES = [
    *(0, 1, 4096, "8", " 1_000 ", "1e3"),
    *("40GiB", "1.5 gb", "512B", "30m", "1h 30m", "0.5s"),
    *("bf16", "fp16", "fp32", "bfloat16", "float16", "float32"),
    *("Qwen/Qwen2-0.5B", "A100-80GB", "zero_stage=2", "q_proj,v_proj", "python train.py"),
    *([], ["zero_stage=2"], ["python", "train.py", "--epochs", 3]),
    *({}, {"model_type": "llama"}, {"knobs": {"zero_stage": [1, 2]}}),
]
KNOB_VALUES = [2, True, "cpu", "4 layers"]


@pytest.fixture(scope="module", params=RELEASES)
def service(request, tmp_path_factory):
    folder = copy_project(request.param, tmp_path_factory.mktemp("released")) / "runs/service"
    with serving(folder) as (_, client):
        yield types.SimpleNamespace(folder=folder, client=client, before=stored(request.param, "service"))


def test_the_routes_keep_their_parameters_and_fields(service):
    assert_kept(describe_routes(service.client.get("/openapi.json").json()), service.before["routes"], "the routes")


def test_the_job_schema_accepts_what_it_accepted(service):
    old_schema = service.before["job_schema"]
    old = jsonschema.Draft202012Validator(old_schema)
    new = jsonschema.Draft202012Validator(job_schema_in(service.client.get("/openapi.json").json()))
    jobs = [{key: value} for key in old_schema["properties"] for value in VALUES]
    for knob in old_schema["properties"]["set"]["properties"]:
        jobs += [{"set": {knob: value}, "baseline": {knob: value}} for value in KNOB_VALUES]

    accepted = [job for job in jobs if old.is_valid(job)]

    assert {key for job in accepted for key in job} == old_schema["properties"].keys()
    assert [job for job in accepted if not new.is_valid(job)] == []


def test_the_finished_job_is_listed_and_its_files_are_served(service):
    before, client = service.before["finished_job"], service.client
    route, folder = f"/jobs/{before['id']}", service.folder / "jobs" / before["id"]
    result = read_json(folder / "result.json")

    assert_kept(client.get("/jobs").json()[-1], before)
    assert client.get(route).json()["best_tokens_per_s"] == result["best"]["tokens_per_s"]
    assert_kept(client.get(f"{route}/result").json(), result)
    assert client.get(f"{route}/ds_config").json() == result["best"]["ds_config"]
    assert client.get(f"{route}/trials").text.splitlines() == (folder / "trials.csv").read_text().splitlines()
    assert "0000/record.json" in zipfile.ZipFile(io.BytesIO(client.get(f"{route}/trial_folders").content)).namelist()


def test_the_schedule_is_kept(service):
    assert_kept(service.client.get("/schedules").json(), service.before["schedules"])


def test_the_queued_job_is_started(service):
    """The job has no time, so it ends as soon as it has been read and has claimed its folder."""
    before = service.before["queued_job"]
    route = f"/jobs/{before['id']}"

    wait_until(lambda: service.client.get(route).json()["ended_at"], seconds=120)

    assert_kept(service.client.get(route).json(), before | {"status": "failed", "is_bad_input": False})
    assert read_json(service.folder / "jobs" / before["id"] / "job.json")["job"]["seq_len"] == 48
    assert service.client.get(f"{route}/result").json()["status"] == "failed"
