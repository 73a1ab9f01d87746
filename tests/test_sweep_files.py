"""Sweep files, and the clock of a schedule."""

import datetime as dt
import json
import zoneinfo

import pytest

from autotune.inputs.job import job_content, parse_job
from autotune.inputs.sweep import read_sweep
from autotune.service.shares import fair_share
from autotune.service.windows import Window, due, window_after
from autotune.spec.errors import BadInput

PARIS = zoneinfo.ZoneInfo("Europe/Paris")
HOUR = 3600


@pytest.fixture
def read(tmp_path):
    def sweep_of(text, **options):
        (tmp_path / "night.yaml").write_text(text)
        return read_sweep(str(tmp_path / "night.yaml"), options)

    return sweep_of


@pytest.fixture
def schedule(read):
    return lambda cron, end: read(f"cron: '{cron}'\n{end}\ntimezone: Europe/Paris\njobs: [{{name: a, model: gpt2}}]")


def at(text, fold=0):
    return dt.datetime.fromisoformat(text).replace(tzinfo=PARIS, fold=fold).timestamp()


def test_a_matrix_multiplies_the_jobs(read, tmp_path):
    (tmp_path / "lora.yaml").write_text("lora_rank: 8\nbase: ds.json\nout: elsewhere")
    (tmp_path / "ds.json").write_text("{}")
    sweep = read(
        "until: 7:00\nglobal_batch: 64\ndefaults: {memory: 1GiB, set: {compile: no}}\n"
        "matrix: {model: [Qwen/Qwen2-0.5B, gpt2], gpus: [2, 4]}\n"
        "jobs: [{name: full, global_batch: 32, set: {zero_stage: 3}}, lora.yaml]"
    )
    assert (sweep.name, sweep.until, len(sweep.jobs)) == ("night", dt.time(7), 8)
    full, lora = parse_job(sweep.jobs["full-Qwen_Qwen2-0.5B-gpus2"]), parse_job(sweep.jobs["lora-gpt2-gpus4"])
    assert (full.global_batch, full.memory, full.set) == (32, 1 << 30, {"compile": False, "zero_stage": 3})
    assert (lora.global_batch, lora.lora_rank, lora.base, lora.out) == (64, 8, str(tmp_path / "ds.json"), None)


def test_a_job_survives_being_stored():
    job = parse_job({"model": "gpt2", "memory": "1.5TB", "time": "1h30m", "set": ["reduce_bucket_size=2 layers"]})
    assert parse_job(json.loads(json.dumps(job_content(job)))).model_dump() == job.model_dump()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("jobs: [{name: a}]", "has no deadline"),
        ("time: 1h", "has no jobs"),
        ("until: 25:00\njobs: [{name: a}]", "line 1: until: '25:00' is not a time of day"),
        ("time: 1h\njobs:\n- name: a\n  seq_lne: 8", "line 4: job 1: 'seq_lne' is not a key.*'seq_len'"),
        ("time: 1h\njobs: [{model: gpt2}]", "job 1: has no name"),
        ("time: 1h\njobs: [{name: a}, {name: A}]", "two jobs are called"),
        ("time: 1h\njobs: [{name: ../a}]", "cannot name a job's folder"),
        ("time: 1h\njobs: [{name: history}]", "cannot name a job's folder"),
        ("time: 1h\njobs: {a: {}}", "jobs: must be written like"),
        (f"time: 1h\nmatrix: {{seed: {list(range(99))}, gpus: [1, 2, 4]}}", "297 jobs"),
        ("time: 1h\ntimezone: Europe/Pariss", "Did you mean 'Europe/Paris'"),
        ("time: 1h\ntimezone: 12345", "is not a time zone. Write it like Europe/Paris"),
        ("time: 1h\ncron: 0 22 * *", "it has 4 fields"),
        ("time: 1h\ncron: 0 0 30 2 *", "never comes"),
        ("time: 1h\nwebhook: file:///etc/passwd", "must be a URL"),
    ],
)
def test_a_bad_sweep(read, text, words):
    with pytest.raises(BadInput, match=f"night.yaml.*{words}"):
        read(text)


def test_what_a_job_cannot_use_goes_to_the_others():
    assert fair_share(900, [None, None, None]) == 300
    assert fair_share(900, [None, 100, None]) == 400
    assert fair_share(900, [100, None]) == 100
    assert fair_share(900, [5000, None]) == 450


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("0 22 * * 0", "2026-06-07 22:00"),  # a Sunday
        ("0 22 * * 7", "2026-06-07 22:00"),
        ("0 22 * * 1-5", "2026-06-08 22:00"),
        ("0 22 * * sat-sun", "2026-06-06 22:00"),
        ("0 22 7 * mon", "2026-06-07 22:00"),  # the day or the weekday, as in cron
        ("@daily", "2026-06-07 00:00"),
    ],
)
def test_cron_means_what_it_means_to_cron(schedule, cron, expected):
    assert window_after(schedule(cron, "time: 1h"), at("2026-06-06 12:00")).start == at(expected)


def test_a_missed_start_runs_late_while_its_window_is_open_and_is_else_skipped(schedule):
    nightly, handled = schedule("0 22 * * *", "until: 07:00"), at("2026-06-01 12:00")
    first = Window(at("2026-06-01 22:00"), at("2026-06-02 07:00"))
    assert due(nightly, handled, at("2026-06-01 21:59")) == (None, None, handled)
    assert due(nightly, handled, at("2026-06-02 01:00"))[:2] == (first, None)
    assert due(nightly, handled, at("2026-06-02 06:50"))[:2] == (None, first)
    window, missed, handled = due(nightly, handled, at("2026-06-20 23:00"))
    assert (window.start, missed) == (at("2026-06-20 22:00"), first)
    assert due(nightly, handled, at("2026-06-20 23:30")).window is None


def test_a_window_ends_where_the_next_begins(schedule):
    window = window_after(schedule("0 */2 * * *", "time: 3h"), at("2026-06-01 11:00"))
    assert window == (at("2026-06-01 12:00"), at("2026-06-01 14:00"))


def test_a_clock_change_neither_drops_nor_doubles_a_start(schedule):
    nightly = schedule("30 2 * * *", "time: 10m")
    assert window_after(nightly, at("2026-03-29 00:00")).start == at("2026-03-29 03:30")  # 02:30 does not exist
    first = window_after(nightly, at("2026-10-25 00:00")).start  # 02:30 comes twice
    assert first == at("2026-10-25 02:30", fold=0)
    for after in (first, at("2026-10-25 02:10", fold=1)):
        assert window_after(nightly, after).start == at("2026-10-26 02:30")


@pytest.mark.parametrize(("end", "hours"), [("until: 07:00", 8), ("until: 7am", 8), ("time: 9h", 9), ("until: 9h", 9)])
def test_until_is_on_the_wall_clock_and_a_duration_is_not(schedule, end, hours):
    window = window_after(schedule("0 22 * * *", end), at("2026-03-28 12:00"))
    assert window.end - window.start == hours * HOUR


def test_waiting_in_a_queue_does_not_move_until_to_the_next_day(schedule):
    sweep = schedule("0 22 * * *", "until: '07:00'")
    assert sweep.deadline(at("2026-06-02 07:05"), asked_at=at("2026-06-01 23:00")) == at("2026-06-02 07:00")
