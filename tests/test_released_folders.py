"""The folders of every earlier release open, resume, report and export, with the answers that the release gave."""

from pathlib import Path

import pytest
import yaml
from released_support import (
    FRAMEWORKS,
    NO_TIME,
    assert_kept,
    assert_same_answer,
    check_same_answers,
    check_same_default_folders,
    command_line,
    describe_export,
    read_json,
    repeat_trial,
    stored,
    use_installed_versions,
)

import autotune

# 0.1.0 wrote these into its recipes, where they cut the user's rows or removed their adapters.
CORRECTED = {"llama_factory.yaml": ("cutoff_len", "finetuning_type"), "axolotl.yaml": ("sequence_len", "adapter")}


@pytest.fixture
def resumable_release(warm_ranks, release):
    """Also lends warm ranks, and makes the runs look as if they had been made with today's libraries."""
    use_installed_versions(Path("runs"))
    return release


def record_files(folder):
    return {path: path.read_text() for path in Path(folder).glob("trials/*/record.json")}


def launched_in_search(result):
    return [record for record in result.to_dict()["trials"] if record["launched"]]


def test_a_run_opens_with_its_answer(release):
    for folder, before in stored(release, "answers")["loaded"].items():
        result = autotune.load(folder)
        assert_same_answer(result, before)
        assert list(result.trials["number"]) == [number for number, _ in before["trials"]]


def test_a_run_rebuilt_from_its_records_has_the_same_answer(tmp_path):
    check_same_answers(tmp_path)


def test_a_job_keeps_its_default_folder(tmp_path):
    check_same_default_folders(tmp_path)


def test_the_finished_run_started_again_runs_nothing_and_has_the_same_answer(resumable_release):
    records, table = record_files("runs/finished"), Path("runs/finished/trials.csv")
    columns = table.read_text().splitlines()[0].split(",")
    table.unlink()

    result = autotune.tune("finished.yaml", quiet=True)

    assert_same_answer(result, stored(resumable_release, "answers")["loaded"]["runs/finished"])
    assert record_files("runs/finished") == records
    assert set(columns) <= set(table.read_text().splitlines()[0].split(","))


def test_the_killed_run_keeps_its_trials_and_goes_on(resumable_release):
    records = record_files("runs/killed")
    assert not Path("runs/killed/result.json").exists()

    result = autotune.tune("killed.yaml", quiet=True)

    assert result.status == "ok"
    assert records.items() < record_files("runs/killed").items()
    baseline, cut_off, repeated = launched_in_search(result)
    assert (baseline["status"], baseline["knobs"]["zero_stage"]) == ("ok", 3)
    assert (cut_off["status"], cut_off["knobs"]["zero_stage"]) == ("interrupted", 1)
    assert repeated["tokens_per_s"] > 0
    assert repeated["knobs"]["zero_stage"] == 1


def test_the_scripts_run_goes_on_to_the_same_answer(resumable_release):
    """A same-model check loses its record, as if it had been cut off. A timed trial would change the speed-up."""
    checks = [path for path in sorted(record_files("runs/script")) if read_json(path)["purpose"] == "check"]
    checks[-1].unlink()
    Path("runs/script/result.json").unlink()
    records = record_files("runs/script")

    result = autotune.tune("script.yaml", quiet=True)

    assert_same_answer(result, stored(resumable_release, "answers")["loaded"]["runs/script"])
    assert records.items() < record_files("runs/script").items()
    (new,) = [read_json(path) for path in record_files("runs/script") if path not in records]
    assert (new["purpose"], new["status"]) == ("check", "ok")


def test_the_killed_sweep_goes_on(release):
    """The job that was cut off gets no more time, so it answers from its record and takes no ranks."""
    before = read_json("runs/sweep/summary.json")
    records = record_files("runs/sweep/short") | record_files("runs/sweep/long")
    sweep = yaml.safe_load(Path("sweep.yaml").read_text())
    sweep["jobs"][1]["time"] = NO_TIME
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))

    status, _ = command_line("sweep", "sweep.yaml")

    summary = read_json("runs/sweep/summary.json")
    assert (status, before["status"], summary["status"]) == (0, "running", "ok")
    assert (summary["started_at"], summary["last_run"]) == (before["started_at"], before["last_run"])
    assert record_files("runs/sweep/short") | record_files("runs/sweep/long") == records
    assert_kept(summary["jobs"][0], before["jobs"][0])
    last_run = read_json(Path("runs/sweep", before["last_run"], "summary.json"))
    assert summary["jobs"][1]["change"]["tokens_per_s_before"] == last_run["jobs"][1]["tokens_per_s"]


def test_the_plan_made_again_has_its_folder_and_its_fields(warm, release):
    (path,) = Path("runs").glob("*-plan/plan.json")
    before = read_json(path)

    plan = autotune.plan("plan.yaml")

    assert Path(plan.report) == path.with_name("report.html").absolute()
    assert before.keys() <= read_json(path).keys()
    assert [name for name in before if not hasattr(plan, name)] == []
    assert [name for name in before["shortlist"][0] if not hasattr(plan.shortlist[0], name)] == []


def test_a_stored_trial_is_repeated_by_hand(release):
    report = repeat_trial("runs/sweep/short/trials/0000/trial.json")

    assert set(stored(release, "surface")["rank_fields"]) <= report.keys()
    assert report["failure"] is None
    assert report["losses"]


def report_of(folder):
    status, output = command_line("report", folder)
    assert status == 0
    return Path(output.strip()).read_text()


@pytest.mark.parametrize("folder", ["runs/finished", "runs/killed", "runs/script"])
def test_a_runs_report_shows_its_speed(release, folder):
    best = stored(release, "answers")["loaded"][folder]["best"]
    assert f"{best['tokens_per_s']:,.0f} tokens/s" in report_of(folder)


def test_the_plans_report_shows_its_speed(release):
    (path,) = Path("runs").glob("*-plan/plan.json")
    first = read_json(path)["shortlist"][0]
    assert f"{first['predicted_tokens_per_s']:,.0f}" in report_of(path.parent)


def test_a_sweeps_report_shows_each_jobs_speed(release):
    (path,) = Path("runs/sweep/history").glob("*/summary.json")
    page = report_of(path.parent)
    for job in read_json(path)["jobs"]:
        assert f"{job['tokens_per_s']:,.0f}" in page


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_export_has_the_same_settings(release, framework):
    for folder, before in stored(release, "exports").items():
        status, _ = command_line("export", folder, "--for", framework)

        exported = describe_export(Path(folder, "export", framework))
        assert status == 0
        for name in CORRECTED.keys() & exported.keys():
            for key in CORRECTED[name]:
                assert key not in exported[name]
                del before[framework][name][key]
        assert_kept(exported, before[framework], f"the export of {folder}")
        assert exported["ds_config.json"] == before[framework]["ds_config.json"]


def test_a_scripts_run_is_exported_for_its_command(release):
    exported = autotune.load("runs/script").export("command")
    assert f"--nproc_per_node=2 with_trainer.py --deepspeed {exported.folder}/ds_config.json" in exported.command
    assert read_json(exported.folder / "ds_config.json")["zero_optimization"]["stage"] == 1
