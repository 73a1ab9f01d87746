"""A sweep shares its folder with the user's files, and gets over damage to its own.

These jobs have no time, so each start of one ends as soon as it has written its folder.
"""

import json
import os
import shutil
import threading
import time

import pytest
from released_support import RELEASES, copy_project
from support import QUICK_JOB

from autotune.inputs.sweep import Sweep
from autotune.service.schedule import keep_schedule
from autotune.service.sweep import SweepRun
from autotune.spec.errors import BadInput
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.store.sweep_folder import SweepFolder

JOB = QUICK_JOB | {"time": "0.000001s"}
BAD_JOB = {"model": "./nowhere"}


def sweep_in(folder, is_stopped=False, **jobs):
    stop = threading.Event()
    if is_stopped:
        stop.set()
    return SweepRun(Sweep(name="night", jobs=jobs, seconds=1200), SweepFolder(folder), stop).execute()


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def swept_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    sweep_in(folder, own=JOB, small=BAD_JOB)
    return folder


@pytest.fixture
def swept(swept_once, tmp_path):
    return shutil.copytree(swept_once, tmp_path / "out")


@pytest.mark.parametrize("content", ["nothing", "a model", "a run"])
def test_a_folder_of_the_users_is_neither_used_nor_moved(swept, content):
    if content == "a run":
        shutil.copytree(swept / "own", swept / "small", ignore=shutil.ignore_patterns(".*"))
    (swept / "small").mkdir(exist_ok=True)
    if content == "a model":
        (swept / "small/config.json").write_text("{}")
    (swept / "logs/cron.log").write_text("mine")
    before = files_in(swept / "small")

    for _ in range(2):
        summary = sweep_in(swept, small=JOB | {"seq_len": 8})

    assert "small was not made by this sweep" in summary.jobs[0].reason
    assert ((swept / "small").is_dir(), files_in(swept / "small")) == (True, before)
    assert (swept / "logs/cron.log").read_text() == "mine"
    assert list(swept.glob("history/*/small")) == []
    assert len(list(swept.glob("history/*/own/result.json"))) == len(list(swept.glob("history/*/logs/own.log"))) == 1


@pytest.mark.parametrize("name", ["summary.json", "summary.csv", "report.html", "logs"])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(BadInput, match="another --out") as refusal:
        sweep_in(tmp_path, a=BAD_JOB)
    assert ((tmp_path / name).read_text(), "delete" in str(refusal.value)) == ('{"mine": 1}', False)


@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_releases_folders_are_the_sweeps_own_unless_the_users_files_came_first(release, tmp_path):
    out = copy_project(release, tmp_path) / "runs/sweep"
    stored = json.loads((out / "summary.json").read_text())
    (out / "summary.json").write_text(json.dumps(stored | {"status": "failed"}))
    for name, age in (("short/notes.txt", -60), ("long/config.json", 60)):
        (out / name).write_text("mine")
        os.utime(out / name, (stored["started_at"] - age,) * 2)

    summary = sweep_in(out, short=BAD_JOB)

    assert (out / summary.last_run / "short/result.json").exists()
    assert ((out / "short").exists(), (out / "long/config.json").exists()) == (False, True)


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[" * 100_000,
        lambda text: text.replace('"name": "own"', '"name": "../own"'),
        edited(jobs=None),
        edited(started_at=1e30),
        edited(deadline=float("nan")),
        edited(last_run="../.."),
    ],
)
def test_a_damaged_summary_gets_advice_that_works(swept, damage):
    summary = swept / "summary.json"
    summary.write_text(damage(summary.read_text()))
    before = files_in(swept / "own")

    with pytest.raises(BadInput, match=r"summary\.json: is damaged\. Restore it, or delete it and start the sweep"):
        sweep_in(swept, own=JOB)
    summary.unlink()

    assert sweep_in(swept, is_stopped=True, own=JOB).jobs[0].status == "waiting"
    assert files_in(swept / "own") == before


def test_a_summary_from_a_newer_release_is_not_called_damaged(swept):
    (swept / "summary.json").write_text('{"format": 99}')
    with pytest.raises(BadInput, match="Upgrade deepspeed-autotune"):
        SweepFolder(swept).take_over()


def test_the_service_sets_a_damaged_summary_aside_by_itself(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("summary.json", "report.html"):
        (tmp_path / name).write_text("{")
    SweepFolder(tmp_path).take_over()
    assert "there is no folder './nowhere'" in sweep_in(tmp_path, a=BAD_JOB).jobs[0].reason
    assert (tmp_path / "summary.json.damaged").read_text() == "{"


def test_damage_to_the_last_run_costs_only_the_comparison(swept):
    last_run = swept / sweep_in(swept, is_stopped=True, own=JOB).last_run
    for name in ("summary.json", "own/result.json"):
        (last_run / name).write_text("{")
    (job,) = sweep_in(swept, own=JOB).jobs
    assert (job.reason, job.change) == ("the time was up", None)


def test_an_overdue_sweep_does_not_start_a_job_in_a_folder_of_the_users(swept):
    (swept / "small").mkdir()
    now, folder = time.time(), SweepFolder(swept)
    jobs = [JobSummary(name="small", job=JOB)]
    folder.save(SweepSummary(name="night", status="running", started_at=now - 120, deadline=now - 60, jobs=jobs))
    summary = SweepRun(Sweep(name="night", jobs={"small": JOB}), folder, threading.Event()).execute(now - 60)
    assert (summary.status, files_in(swept / "small")) == ("failed", {})


@pytest.mark.parametrize("text", ["", "{}", '{"handled": "never"}', '{"handled": 1e30}'])
def test_a_damaged_schedule_gets_advice_that_works(tmp_path, text):
    sweep = Sweep(name="night", jobs=dict.fromkeys("abc", QUICK_JOB), seconds=60, cron="0 22 * * *", timezone="UTC")
    stop, said = threading.Event(), []
    stop.set()
    (tmp_path / "schedule.json").write_text(text)

    with pytest.raises(BadInput, match=r"schedule\.json: is damaged.*delete"):
        keep_schedule(sweep, SweepFolder(tmp_path), stop, said.append, print)
    (tmp_path / "schedule.json").unlink()
    keep_schedule(sweep, SweepFolder(tmp_path), stop, said.append, print)

    assert "1m00s is too little for 3 jobs" in said[0]
