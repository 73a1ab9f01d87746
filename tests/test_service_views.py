"""What the page rests on: mistakes by their lines, links without the token, cheap polls, and estimates' turns."""

import sys
import threading
import time
import types

import httpx
import pytest
from page_support import DAY, OUTCOME, RECORDS, SCHEDULE, write_trials
from support import QUICK_JOB, finished_run, wait_until

from autotune.inputs.job import parse_job
from autotune.launch import gpus
from autotune.predict.gpus import parse_gpu
from autotune.service import estimate_process, report_links, trial_lines
from autotune.service.job_progress import StoredProgress, read_progress
from autotune.service.submission import describe_keys
from autotune.service.turns import TakingTurns, Turns
from autotune.spec.errors import BadInput
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder

BAD_SWEEP = """\
cron: every night
until: "07:00"
timezone: Paris/Europe
model: tiny
defaults:
  global_batch: 0
matrix:
  seq_len: [64, long]
jobs:
  - name: fine
  - name: a/b
    gpus: none
  - {name: c, base: ../service.db}
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model: tiny\nquantize: 4bit\nlora_rank: 8\n", []),
        ("quantize: 4bit\nmodel: tiny\nlora_rank: 8\nseed: x\n", [(4, "seed: ")]),
        ("seq_len: x\n", [(None, "model: is missing"), (1, "seq_len: ")]),
        ("global_batch: 4\ngpus: 3\nMODEL: ./none\n", [(1, "global"), (3, "no folder")]),
        ("command: python a.py\nseq_len: 8\ntime: 5\n", [(1, "--allow-code"), (3, "time: ")]),
        ("\ufeff# mine\r\nmodel: tiny\r\nbase: none.json\r\nspace: fast\r\n", [(3, "none.json"), (4, "space: ")]),
        ('{\n  "model": "tiny",\n  "gpus": 0,\n  "set": {"stage": 1}\n}', [(3, "gpus: "), (4, "zero_stage")]),
        ("model: tiny\nset: [\n", [(3, "is not valid YAML")]),
        ("", [(None, "is empty")]),
        ("jobs: [{name: a, model: tiny, seed: x}]", [(None, "no deadline"), (1, "seed: ")]),
        ("seq_len: 12\nmodel: tiny\nseq-len: 13\nmemory: 4", [(None, "two spellings"), (4, "memory: ")]),
        (
            "model: tiny\nquantize: 4bit\nset: [zero_stage=9, micro_batch=x]",
            [(2, "Give lora_rank"), (3, "9"), (3, "x")],
        ),
        ("time: 1h\nmodel: tiny\nquantize: 4bit\njobs:\n- {name: a, lora_rank: 8, seed: x}", [(5, "seed: ")]),
        (
            "time: 1h\njobs:\n- {name: a, model: tiny, seed: x}\n- {name: a, model: tiny}\n- {name: b}",
            [(3, "seed: "), (4, "two jobs are called"), (5, "model: is missing")],
        ),
        (
            BAD_SWEEP,
            [
                (1, "cron"),
                (3, "timezone"),
                (6, "global_batch"),
                (8, "long"),
                (11, "a/b"),
                (12, "gpus"),
                (13, "outside"),
            ],
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_mistake_has_its_line(still_service, text, expected):
    found = still_service.http.post("/drafts/mistakes", content=text).json()
    assert [mistake["line"] for mistake in found] == [line for line, _ in expected], found
    for mistake, (_, words) in zip(found, expected, strict=True):
        assert words in mistake["message"]
        assert "the request" not in mistake["message"]


def test_only_an_estimate_may_name_more_gpus_than_the_service_has(still_service):
    def count(kind):
        return len(still_service.http.post(f"/drafts/mistakes?kind={kind}", content="model: tiny\ngpus: 512").json())

    assert (count("job"), count("estimate")) == (1, 0)


def test_the_form_offers_only_what_is_inside_the_files_folder(still_service):
    files = still_service.folder / "files"
    (still_service.folder / "secret").mkdir()
    (still_service.folder / "secret/config.json").write_text("{}")
    (files / "out").symlink_to(still_service.folder / "secret")
    (files / "same").symlink_to(files / "tiny")
    (files / "ds.json").write_text("{}")
    form = still_service.http.get("/form").json()
    choices = {field["key"]: field["choices"] for field in form["fields"]}
    assert (form["models"], choices["base"], choices["quantize"]) == (["same", "tiny"], ["ds.json"], ["4bit", "8bit"])


def test_a_sweep_with_a_cron_is_accepted_with_a_note(still_service):
    accepted = still_service.http.post("/sweeps", content=SCHEDULE)
    assert (accepted.status_code, "runs once" in accepted.json()["reason"]) == (201, True)


def test_a_task_from_before_submissions_were_kept_is_shown_as_it_is_stored(still_service):
    id = still_service.state.submit("job", "old", QUICK_JOB).id
    assert "seq_len 32, global_batch 1" in still_service.http.get("/tasks").json()["tasks"][0]["description"]
    assert "seq_len: 32\n" in still_service.http.get(f"/jobs/{id}/submitted").text


def test_a_sweep_from_before_submissions_were_kept_can_be_submitted_again(still_service):
    stored = still_service.state.content(still_service.submit(f"{SCHEDULE}time: 90m", "sweeps"))
    text = still_service.http.get(f"/sweeps/{still_service.state.submit('sweep', 'old', stored).id}/submitted").text
    assert still_service.state.content(still_service.submit(text, "sweeps")) == stored


def test_a_job_from_a_client_is_described_in_words_and_without_its_secrets():
    sent = {"memory": "42949672960.000000B", "base": {"zero_optimization": {"stage": 2}}}
    assert describe_keys(sent) == "memory 40.00 GiB, base of ZeRO stage 2"
    described = describe_keys({"command": "HF_TOKEN=hf_secret python train.py --lr 0.1"})
    assert ("train.py --lr 0.1" in described, "hf_secret" in described) == (True, False)


def test_a_sweep_counts_every_launch_of_its_jobs_whether_they_have_ended_or_not(still_service):
    id = still_service.sweep(is_finished=False)
    jobs = [still_service.http.get(f"/sweeps/{id}/jobs/{name}").json()["trials"] for name in ("short", "très long")]
    sweep = still_service.http.get(f"/sweeps/{id}").json()
    assert ([job["launches"] for job in sweep["jobs"]], sweep["trials"]) == (jobs, sum(jobs))


def test_a_night_that_was_cancelled_is_no_drop(still_service):
    id = still_service.schedule_with_nights([(100, "1"), (40, "1")])
    folder = SweepFolder(still_service.folder / "schedules" / id)
    cut_off = folder.summary().jobs[0].model_copy(update={"status": "interrupted"})
    folder.save(folder.summary().model_copy(update={"jobs": [cut_off]}))
    night = still_service.http.get(f"/schedules/{id}").json()["nights"]["main"][1]
    assert (night["status"], night["is_drop"], night["tokens_per_s"]) == ("interrupted", False, None)


def test_a_finished_job_has_its_answers_speed_and_not_its_luckiest_trials(still_service):
    view = still_service.http.get(f"/jobs/{still_service.finished_job()}").json()
    assert view["best_tokens_per_s"] == view["answer"]["tokens_per_s"] == OUTCOME.best.speed


def test_a_link_opens_one_tasks_reports_and_logs_and_nothing_else(still_service, monkeypatch):
    id, other = still_service.sweep(is_finished=True), still_service.finished_job()
    folder = still_service.http.get(f"/sweeps/{id}").json()["report_link"].removesuffix("report.html")
    (still_service.folder / "sweeps" / id / "short/trials/0000/out.log").symlink_to(still_service.folder / "service.db")

    with httpx.Client(base_url=still_service.url) as without_token:

        def status(name, within=folder):
            return without_token.get(f"{within}{name}").status_code

        assert 'href="./tr%C3%A8s%20long/report.html"' in without_token.get(f"{folder}report.html").text
        assert status("tr%C3%A8s%20long/report.html") == status("short/trials/0000/rank0.log") == 200
        assert "sandbox" in without_token.get(f"{folder}report.html").headers["content-security-policy"]
        for name in (
            "summary.json",
            "short/result.json",
            "%2E%2E/report.html",
            "a%00/report.html",
            "x" * 300 + "/report.html",
        ):
            assert status(name) == 404
        assert status("short/trials/0000/out.log") == 404
        assert status("report.html", folder.replace(id, other)) == status("report.html", f"reports/{id}/é/") == 403
        now = time.time()
        for days, expected in ((1, 200), (2, 403)):
            monkeypatch.setattr(report_links, "time", types.SimpleNamespace(time=lambda days=days: now + days * DAY))
            assert status("report.html") == expected


def test_a_poll_reads_no_record_of_a_job_that_has_ended_and_none_twice(still_service, monkeypatch):
    id = still_service.sweep(is_finished=False)
    read, read_stored = [], trial_lines.read_stored
    monkeypatch.setattr(trial_lines, "read_stored", lambda path, kind: read.append(path) or read_stored(path, kind))
    before = still_service.http.get(f"/sweeps/{id}").json()["trials"]
    write_trials(still_service.folder / "sweeps" / id / "très long", RECORDS[2:3])
    assert still_service.http.get(f"/sweeps/{id}").json()["trials"] == before + 1
    assert sorted(f"{path.parts[-4]} {path.parts[-2]}" for path in read) == [f"très long 000{n}" for n in range(3)]


def test_a_schedules_next_run_does_not_show_the_last_runs_trials(tmp_path):
    for night, speed in enumerate((100.0, 200.0)):
        write_trials(tmp_path / "job", [RECORDS[0].model_copy(update={"tokens_per_s": speed})])
        (tmp_path / "job/job.json").write_text("{}")
        assert [line.tokens_per_s for line in trial_lines.launched_trials(tmp_path / "job")] == [speed]
        (tmp_path / "job").rename(tmp_path / f"night{night}")
        time.sleep(0.02)  # a file's time is no finer than the kernel's tick


def test_a_damaged_night_hides_no_other(still_service):
    id = still_service.schedule_with_nights([(100, "1"), (90, "1"), (80, "2")])
    (SweepFolder(still_service.folder / "schedules" / id).run_folders()[1] / "summary.json").write_text("{")
    nights = still_service.http.get(f"/schedules/{id}").json()["nights"]["main"]
    assert [night["tokens_per_s"] for night in nights] == [100, None, 80]
    assert (nights[2]["speed_ratio"], nights[2]["versions_changed"]) == (0.8, {"deepspeed": ["1", "2"]})


class Devices:
    """Stands in for a machine on which trials end when the test says so."""

    def __init__(self, has_cores_to_spare):
        self.running, self.ended = [], []
        self.leaves_a_core = lambda trial: has_cores_to_spare

    def start(self, number, trial):
        self.running.append(number)

    def wait(self, seconds):
        if not self.ended:
            return None
        self.running.remove(self.ended[0])
        return types.SimpleNamespace(number=self.ended.pop(0))


class Estimate:
    """Asks for its turn as the service does, and keeps it until it is told to end."""

    def __init__(self, folder):
        self.has_begun, self._may_end = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, args=(folder,), daemon=True)
        self._thread.start()
        self.has_begun.wait(0.3)

    def _work(self, folder):
        with Turns(folder).for_an_estimate():
            self.has_begun.set()
            self._may_end.wait()

    def end(self):
        self._may_end.set()
        self._thread.join()


def job_on(devices, folder):
    return TakingTurns(devices, Turns(folder), StoredProgress(folder, time.time() + 60).trial_is_due)


def trial(confirms=False):
    return types.SimpleNamespace(confirms=confirms)


def test_an_estimate_runs_between_trials_that_need_every_core(tmp_path):
    devices = Devices(has_cores_to_spare=False)
    job = job_on(devices, tmp_path)
    job.start(0, trial())
    job.start(1, trial())
    estimate = Estimate(tmp_path)
    devices.ended.append(0)
    job.wait(0)
    job.start(2, trial())
    assert (devices.running, estimate.has_begun.wait(0.2)) == ([1], False)

    devices.ended.append(1)
    job.wait(0)
    assert estimate.has_begun.wait(30)
    job.wait(0)
    assert (devices.running, read_progress(tmp_path).waits_for_an_estimate) == ([], True)

    estimate.end()
    job.wait(0)
    assert (devices.running, read_progress(tmp_path).waits_for_an_estimate) == ([2], False)


def test_an_estimate_runs_beside_a_trial_that_leaves_a_core(tmp_path):
    devices = Devices(has_cores_to_spare=True)
    job = job_on(devices, tmp_path)
    job.start(0, trial())
    estimate = Estimate(tmp_path)
    assert estimate.has_begun.wait(30)
    job.start(1, trial())
    estimate.end()
    assert devices.running == [0, 1]


def test_an_estimate_makes_way_for_a_confirmation_and_starts_again_after_its_job(still_service, monkeypatch):
    def status():
        return still_service.http.get(f"/estimates/{id}").json()["status"]

    def has_started_its_trial():
        job.wait(0)
        return devices.running

    sleeper = [sys.executable, "-c", "import time; time.sleep(60)"]
    monkeypatch.setattr(estimate_process.processes, "python_command", lambda *_: sleeper)
    id = still_service.submit(route="estimates")
    wait_until(lambda: status() == "running")
    devices, turns = Devices(has_cores_to_spare=False), Turns(still_service.folder)
    job = TakingTurns(devices, turns, StoredProgress(still_service.folder, time.time()).trial_is_due)
    job.start(0, trial(confirms=True))
    wait_until(has_started_its_trial, seconds=20)
    devices.ended.append(0)
    job.wait(0)
    time.sleep(0.3)
    assert (status(), read_progress(still_service.folder).phase) == ("waiting", "confirming")

    sleeper[-1] = "raise SystemExit(3)"
    turns._job_cannot_wait.release(force=True)  # as the end of the job's process does
    wait_until(lambda: status() == "failed")
    assert "status 3" in still_service.http.get(f"/estimates/{id}").json()["reason"]


def test_an_estimate_assumes_the_gpus_of_the_latest_run_and_never_asks_the_devices(tmp_path):
    job = parse_job({"model": "tiny"})
    with pytest.raises(BadInput, match="gpu: is missing"):
        estimate_process.with_the_services_gpus(job, tmp_path)
    hardware = parse_gpu("L40S").hardware().model_copy(update={"count": 4})
    (tmp_path / "jobs").mkdir()
    finished_run(tmp_path / "jobs/a", hardware=hardware)
    folder = RunFolder(tmp_path / "jobs/a")
    folder.save_setup(folder.outcome().setup)
    named = estimate_process.with_the_services_gpus(job, tmp_path)
    assert (named.gpu.name, named.gpus) == (hardware.name, 4)


def test_an_estimate_that_cannot_be_made_says_why(still_service, monkeypatch):
    monkeypatch.setattr(gpus, "are_installed", lambda: True)
    monkeypatch.delenv(gpus.CUDA, raising=False)
    id = still_service.submit(route="estimates")
    reason = wait_until(lambda: still_service.http.get(f"/estimates/{id}").json()["reason"])
    assert "Name them, like 8xA100-80GB" in reason
    assert still_service.http.get("/estimates/none").status_code == 404
