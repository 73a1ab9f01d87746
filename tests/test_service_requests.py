"""Whatever a request holds, the service answers with a reason, and reads nothing outside its files folder."""

import json
import logging
import os
import sqlite3
import sys

import pytest
import yaml
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from support import QUICK_JOB, SHALLOW

from autotune.inputs.job import Job
from autotune.inputs.sweep import SweepFile
from autotune.service.admission import Admission
from autotune.service.queue_runner import QueueRunner
from autotune.service.server import make_app
from autotune.service.state import State
from autotune.spec.errors import BadInput

SWEEP = {"time": "1h", "cron": "0 22 * * *", "timezone": "UTC", "jobs": [{"name": "a"} | QUICK_JOB]}
BODIES = {"/jobs": QUICK_JOB, "/sweeps": SWEEP, "/schedules": SWEEP}
ACCELERATE = {"distributed_type": "DEEPSPEED"}
ODD_VALUES = [
    *(None, True, 0, -1, 0.5, 10**30, -(10**30), 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "\0", "a\0b", "\ud800", "a\nb", "~nobody_at_all", "x" * 5000, "9" * 5000, "²", "٣", "1e999", "auto"),
    *("1e99d", "9" * 400 + "s", "9" * 400 + "GB", "1.2.3s", "http://[", "*/0 * * * */0", "25:61", "a=b"),
    *([], [[]], [None], [{}], [1, "a"], {}, {"": {}}, {"a": []}, {"knobs": {"zero_stage": [[]]}}, {"name": []}),
]
JOB_PLACES = [
    *((key,) for key in (*Job.model_fields, "factory", "scripts")),
    *(("model", key) for key in (*SHALLOW, "text_config", "backbone", "auto_map", "__float__")),
    *(("base", key) for key in ("zero_optimization", "optimizer", "bf16", "train_batch_size", "deepspeed_config")),
    *(("base", "zero_optimization", key) for key in ("stage", "offload_param", "cpu_offload", "reduce_bucket_size")),
    *(("set", key) for key in ("zero_stage", "micro_batch", "reduce_bucket_size", "optimizer")),
    *(("space", "knobs", key) for key in ("zero_stage", "checkpointing")),
    *(("gpu", key) for key in ("name", "memory")),
]
SWEEP_PLACES = [
    *((key,) for key in SweepFile.model_fields),
    *((section, key) for section in ("matrix", "defaults") for key in ("gpus", "model", "set", "time", "")),
    *(("jobs", 0, *place) for place in [("name",), ("job",), ("model",), ("base",), ("time",)]),
]
PLACES = [("/jobs", place) for place in JOB_PLACES]
PLACES += [(route, place) for route in ("/sweeps", "/schedules") for place in SWEEP_PLACES]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-7", "cp037"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    (folder / "files/sub").mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "files")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # any text may be taken for a Hub id
        yield folder


@pytest.fixture(scope="module")
def http(folder):
    """A client of the real app, whose queue is not worked through."""
    state = State(folder / "service.db")
    app = make_app(state, QueueRunner(state, folder, {}), Admission(), "token")
    with TestClient(app, headers={"Authorization": "Bearer token"}) as client:
        yield client


def with_value(content, place, value):
    content = section = json.loads(json.dumps(content))
    for key in place[:-1]:
        section = section[key] if isinstance(key, int) else section.setdefault(key, {})
    section[place[-1]] = value
    return content


def assert_answered(http, route, body):
    """What is refused has a reason. What is accepted can be listed, shown and taken back."""
    answer = http.post(route, content=body)
    assert answer.status_code in (201, 403, 413, 422), answer.text
    if answer.is_error:
        assert answer.json()["detail"]
        return
    own_route = f"{route}/{answer.json()['id']}"
    assert http.get(route).is_success
    assert all(http.get(path).is_success for path in (own_route, f"{own_route}/submitted", "/tasks?limit=1"))
    assert http.delete(own_route).is_success


@settings(max_examples=250)
@given(st.sampled_from(PLACES), st.sampled_from(ODD_VALUES), st.sampled_from([json.dumps, yaml.safe_dump]))
def test_no_value_of_any_key_gives_a_server_error(http, where, value, write):
    route, place = where
    assert_answered(http, route, write(with_value(BODIES[route], place, value)))


@settings(max_examples=60)
@given(st.sampled_from(PLACES), st.sampled_from(ODD_VALUES))
def test_a_draft_has_mistakes_if_and_only_if_it_would_be_refused(http, where, value):
    route, place = where
    body = json.dumps(with_value(BODIES[route], place, value))
    mistakes = http.post(f"/drafts/mistakes?kind={route[1:-1]}", content=body).json()
    assert http.post("/drafts/values", content=body).status_code in (200, 422)
    answer = http.post(route, content=body)
    assert bool(mistakes) == answer.is_error
    if answer.is_success:
        http.delete(f"{route}/{answer.json()['id']}")


@settings(max_examples=150)
@given(st.sampled_from(list(BODIES)), st.sampled_from(ENCODINGS), st.integers(0, 600), st.binary(max_size=4))
def test_no_encoding_and_no_stray_bytes_give_a_server_error(http, route, encoding, position, stray):
    body = json.dumps(BODIES[route]).encode(encoding)
    assert_answered(http, route, body[:position] + stray + body[position:])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('{"model": {"model_type": "\\ud800"}}', "model.model_type: holds '\\ud800'"),
        ('{"model": {"\\u0000": 1}}', "model: holds '\\x00'"),
        ("model: {a: !!binary aGk=}", "model.a: is a kind of value that JSON lacks"),
        ("model: {a: !!set {x}}", "model.a: is a kind of value that JSON lacks"),
        (f"seed: {'9' * 400}", "seed: has over 300 digits"),
        ('{"a": ' * 5000, "nested more than 32 levels"),
        ("a: " + "[" * 5000, "nested more than 32 levels"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize("route", BODIES)
def test_what_cannot_be_stored_is_refused_by_its_key(http, route, body, words):
    answer = http.post(route, content=body)
    assert (answer.status_code, words in answer.json()["detail"]) == (422, True), answer.text


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"gpus": 1_000_000}, "gpus: 1,000,000 is past the limit"),
        ({"global_batch": 1e30}, "global_batch: 1e+30 is past the limit"),
        ({"model": SHALLOW | {"num_hidden_layers": 1_000_000}}, "1,000,000 is past the limit"),
    ],
)
@pytest.mark.parametrize("route", BODIES)
def test_an_oversized_job_never_reaches_the_queue(http, route, keys, words):
    body = QUICK_JOB | keys if route == "/jobs" else SWEEP | {"jobs": [{"name": "a"} | QUICK_JOB | keys]}
    answer = http.post(route, json=body)
    assert (answer.status_code, words in answer.json()["detail"]) == (422, True), answer.text


@pytest.mark.parametrize("is_inline", [True, False])
def test_a_sweep_that_would_be_stored_many_times_over_is_refused(http, folder, is_inline):
    model = SHALLOW | {"padding": "x" * 3_000_000}
    (folder / "files/padded.json").write_text(json.dumps(model))
    job = QUICK_JOB | {"model": model if is_inline else "padded.json"}
    answer = http.post("/sweeps", json={"time": "9h", "defaults": job, "matrix": {"seed": list(range(200))}})
    assert "with their files they are larger than 32.00 MiB" in answer.json()["detail"]


def test_a_sweep_with_too_little_time_is_told_so_when_it_is_submitted(http):
    answer = http.post("/sweeps", json={"time": "1m", "defaults": QUICK_JOB, "matrix": {"seed": [1, 2, 3]}})
    assert "1m00s is too little for 3 jobs" in answer.json()["reason"]


@pytest.fixture(scope="module")
def opened_secrets(folder):
    """Lists each time that the file beside the files folder is opened."""
    (folder / "secret.json").write_text('{"train_batch_size": "the secret"}')
    (folder / "files/link.json").symlink_to(folder / "secret.json")
    (folder / "files/default").symlink_to(folder / "secret.json")
    opened = []

    def note(event, arguments):
        if event == "open" and os.path.realpath(str(arguments[0])) == str(folder / "secret.json"):
            opened.append(arguments[0])

    sys.addaudithook(note)
    return opened


@pytest.mark.parametrize("link", ["../../secret.json", "../link.json", "{folder}/secret.json", "{folder}/none", "~/x"])
def test_a_file_that_an_accelerate_config_names_is_checked_before_it_is_read(http, folder, opened_secrets, link):
    launch = ACCELERATE | {"deepspeed_config": {"deepspeed_config_file": link.format(folder=folder)}}
    (folder / "files/sub/launch.yaml").write_text(yaml.safe_dump(launch))
    for base in ("sub/launch.yaml", launch):
        assert http.post("/jobs", json=QUICK_JOB | {"base": base}).status_code == 403
    assert opened_secrets == []


def test_an_accelerate_config_may_name_a_file_inside(folder, opened_secrets):
    launch = ACCELERATE | {"deepspeed_config": {"deepspeed_config_file": "../secret.json"}}
    (folder / "files/sub/launch.yaml").write_text(yaml.safe_dump(launch))
    (folder / "files/secret.json").write_text('{"gradient_clipping": 0.25}')  # as it is seen from the config's folder
    _, stored = Admission().job(QUICK_JOB | {"base": "sub/launch.yaml"})
    assert (stored["base"]["gradient_clipping"], opened_secrets) == (0.25, [])


@pytest.mark.parametrize(
    "keys", [{"base": "default"}, {"model": "default"}, {"model": SHALLOW | {"vision": {"backbone": "../x"}}}]
)
def test_other_paths_are_checked_too(http, opened_secrets, keys):
    answer = http.post("/jobs", json=QUICK_JOB | keys)
    assert (answer.status_code, opened_secrets) == (403, [])


@pytest.mark.parametrize("keys", [{"OUT": "x"}, {"Warm-Start": "x"}, {"Python": "x"}, {"BASE": "../secret.json"}])
@pytest.mark.parametrize("route", BODIES)
def test_no_spelling_of_a_key_gets_past_the_rules(http, opened_secrets, route, keys):
    assert (http.post(route, json=BODIES[route] | keys).status_code, opened_secrets) == (403, [])


def test_a_key_may_be_typed_in_any_case(http):
    assert http.post("/jobs", json=QUICK_JOB | {"Lora-Rank": 4}).status_code == 201


def test_a_check_that_fails_refuses_the_request_and_is_logged(http, monkeypatch, caplog):
    monkeypatch.setattr(Admission, "job", lambda *_: 1 / 0)
    with caplog.at_level(logging.ERROR):
        answer = http.post("/jobs", json=QUICK_JOB)
    assert (answer.status_code, "ZeroDivisionError" in caplog.text) == (422, True)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE tasks SET content = '{'",
        "UPDATE tasks SET content = '7'",
        "UPDATE tasks SET status = 'lost'",
        "UPDATE tasks SET created_at = 9e99",
        "ALTER TABLE tasks DROP COLUMN reason",
        "UPDATE schedules SET content = '{}'",
        "UPDATE schedules SET content = replace(content, 'UTC', 'Nowhere')",
        "UPDATE schedules SET content = replace(content, '22', '99')",
        "UPDATE schedules SET handled = 'never'",
        slice(0, 20),
        slice(4096, 8192),
    ],
    ids=str,
)
def test_a_damaged_database_is_refused_with_advice_that_works(tmp_path, damage):
    path = tmp_path / "service.db"
    state = State(path)
    state.submit("job", "a", QUICK_JOB)
    state.add_schedule({"name": "a", "jobs": {}, "seconds": 60, "cron": "0 22 * * *", "timezone": "UTC"})
    if isinstance(damage, str):
        sqlite3.connect(path).executescript(damage).connection.close()
    else:
        content = bytearray(path.read_bytes())
        content[damage] = b"\xff" * (damage.stop - damage.start)
        path.write_bytes(content)

    with pytest.raises(BadInput, match=r"service\.db: .* move it away and start the service again"):
        State(path)
    path.rename(tmp_path / "away.db")
    assert State(path).submit("job", "a", QUICK_JOB).status == "queued"


def test_a_sweep_whose_summary_is_damaged_can_still_be_watched(http, folder):
    id = http.post("/sweeps", json=SWEEP).json()["id"]
    (folder / "sweeps" / id).mkdir(parents=True)
    (folder / "sweeps" / id / "summary.json").write_text("{")
    assert "is damaged. Restore it, or submit the sweep again" in http.get(f"/sweeps/{id}").json()["notes"][0]
