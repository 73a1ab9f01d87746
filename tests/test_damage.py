"""A damaged or missing file gives a recovery, or advice that works. Either way nothing is lost."""

import json
import shutil
from pathlib import Path

import pytest
from released_support import NO_TIME, command_line, read_json, use_installed_versions

import autotune
from autotune.store.run_folder import RunFolder
from autotune.tuning.restart import check_trials_are_comparable
from autotune.tuning.warm_start import read_warm_start

RUN = Path("runs/finished")
KILLED = Path("runs/killed")  # it has no result.json, and so no copy of anything
# Each file, with a field that it cannot do without.
FILES = {
    "result.json": "best",
    "job.json": "job",
    "setup.json": "gpus",
    "space.json": "knobs",
    "trials/0001/record.json": "tokens_per_s",
    "trials/0001/trial.json": "knobs",
}
EDITS = ("missing", "truncated", "empty", "a list", "wrong type", "missing field", "a directory")


def damage(path, edit, field):
    """Gives the bytes that are left, which must not be lost."""
    content = read_json(path)
    if edit in ("missing", "a directory"):
        path.unlink()
        if edit == "missing":
            return None
        path.mkdir()
        path = path / "notes.txt"
    texts = {
        "truncated": json.dumps(content)[:60],
        "empty": "",
        "a list": "[1, 2]",
        "wrong type": json.dumps(content | {field: "many"}),
        "missing field": json.dumps({key: value for key, value in content.items() if key != field}),
        "a directory": "mine",
    }
    path.write_text(texts[edit])
    return path.read_bytes()


def set_aside(folder):
    return [path.read_bytes() for path in folder.glob("damaged/**/*") if path.is_file()]


def answer_of(result):
    content = result.to_dict()
    numbers = [record["number"] for record in content["trials"] + content["confirmation"] if record["launched"]]
    return content["best"], content["speed_up"], numbers


def run_again(job="finished.yaml", **options):
    return autotune.tune(job, time=NO_TIME, quiet=True, **options)


def check_opens(answer):
    assert answer_of(autotune.load(RUN)) == answer
    assert read_warm_start(str(RUN)).best.number == answer[0]["number"]
    assert command_line("export", RUN, "--for", "deepspeed")[0] == 0
    assert read_json(RUN / "export/deepspeed/ds_config.json") == answer[0]["ds_config"]
    assert command_line("report", RUN)[0] == 0
    assert f"{answer[0]['tokens_per_s']:,.0f} tokens/s" in (RUN / "report.html").read_text()


@pytest.fixture
def answer(release):
    """Gives the finished run's answer. Its folder has the spare of job.json that every start leaves."""
    return answer_of(run_again())


@pytest.mark.parametrize("name", FILES)
def test_a_finished_run_recovers_from_any_one_damaged_file(answer, name):
    whole = shutil.copytree(RUN, "whole")
    for edit in EDITS:
        shutil.rmtree(RUN)
        shutil.copytree(whole, RUN)
        left = damage(RUN / name, edit, FILES[name])

        check_opens(answer)
        result = run_again()

        assert (result.status, answer_of(result)) == ("ok", answer), edit
        assert set_aside(RUN) == ([] if left is None else [left]), edit
        if not name.endswith("trial.json"):  # which only a rank reads
            assert FILES[name] in read_json(RUN / name), edit


@pytest.mark.parametrize("name", ["trials/0001", "trials/0004", "trials"])
@pytest.mark.parametrize("has_a_file_in_its_place", [False, True])
def test_lost_trial_folders_come_back_from_the_result(answer, name, has_a_file_in_its_place):
    records = RunFolder(RUN).records()
    shutil.rmtree(RUN / name)
    if has_a_file_in_its_place:
        (RUN / name).write_text("mine")

    assert answer_of(autotune.load(RUN)) == answer
    assert answer_of(run_again()) == answer

    assert set_aside(RUN) == ([b"mine"] if has_a_file_in_its_place else [])
    (RUN / "result.json").unlink()
    assert RunFolder(RUN).records() == records


def test_directories_in_the_place_of_outputs_are_set_aside(answer):
    for name in ("ds_config.json", "trials.csv", "report.html"):
        (RUN / name).unlink()
        (RUN / name).mkdir()
        (RUN / name / "notes.txt").write_text("mine")
    check_opens(answer)
    assert answer_of(run_again()) == answer
    assert set_aside(RUN) == [b"mine"] * 3


def test_the_next_best_answers_if_the_winners_record_and_its_copy_are_both_lost(answer):
    (RUN / "result.json").unlink()
    shutil.rmtree(RUN / f"trials/{answer[0]['number']:04}")
    result = autotune.load(RUN)
    assert (result.status, result.to_dict()["best"]["number"]) == ("interrupted", 2)


def test_a_killed_run_that_lost_everything_but_its_job_goes_on_as_advised(warm_ranks, release, capsys):
    use_installed_versions(KILLED)
    names = ("setup.json", "space.json", "trials/0000/record.json", "trials/0001/trial.json")
    left = [damage(KILLED / name, "truncated", None) for name in names]
    for arguments in (["report", KILLED], ["export", KILLED, "--for", "trainer"]):
        assert command_line(*arguments)[0] == 2
        assert "the same `autotune run` command" in capsys.readouterr().err
    with pytest.raises(autotune.BadInput, match=r"warm_start: .* the same `autotune run` command"):
        run_again(warm_start=KILLED, out="other")

    result = autotune.tune("killed.yaml", trials=1, quiet=True)

    cut_off, repeated = [record for record in result.to_dict()["trials"] if record["launched"]]
    assert (cut_off["status"], repeated["status"], repeated["knobs"]) == ("interrupted", "ok", cut_off["knobs"])
    assert set(left) <= set(set_aside(KILLED))
    assert autotune.load(KILLED).ds_config == result.ds_config


def test_a_setup_in_the_place_of_a_lost_one_must_agree_with_the_trials(release):
    folder = RunFolder(KILLED)
    with pytest.raises(autotune.BadInput, match="ran with gpus 2, and this is 4"):
        check_trials_are_comparable(folder, folder.stored_setup().model_copy(update={"gpus": 4}))
    assert folder.stored_setup() is None


def test_a_released_run_without_its_job_is_a_warm_start_as_advised(warm_ranks, release):
    damage(RUN / "job.json", "truncated", None)
    before = {path: path.read_bytes() for path in RUN.rglob("*.json")}
    with pytest.raises(autotune.BadInput, match=f"another --out, and --warm-start {RUN.absolute()}"):
        run_again()

    result = autotune.tune("finished.yaml", out="other", warm_start=RUN, trials=1, quiet=True)

    assert result.status == "ok"
    assert {path: path.read_bytes() for path in RUN.rglob("*.json")} == before


def test_a_released_scripts_run_without_its_job_is_exported_as_advised(release):
    damage(Path("runs/script/job.json"), "empty", None)
    result = autotune.load("runs/script")
    with pytest.raises(autotune.BadInput, match=r"job\.json, which is missing or damaged.*--for trainer"):
        result.export("command")
    assert read_json(result.export("trainer").folder / "ds_config.json")["zero_optimization"]["stage"] == 1


def test_a_file_of_a_newer_release_is_not_taken_for_damage(answer):
    (RUN / "result.json").write_text('{"format": 2}')
    with pytest.raises(autotune.BadInput, match="from a newer release"):
        run_again()
    assert read_json(RUN / "result.json") == {"format": 2}


def test_a_damaged_plan_is_made_again_as_advised(warm, release, capsys):
    (path,) = Path("runs").glob("*-plan/plan.json")
    for edit in EDITS:
        left = damage(path, edit, "shortlist")
        assert command_line("report", path.parent)[0] == 2
        assert "the same `autotune plan` command" in capsys.readouterr().err

        plan = autotune.plan("plan.yaml")

        assert command_line("report", path.parent) == (0, f"{path.with_name('report.html').absolute()}\n")
        assert read_json(path)["shortlist"][0]["knobs"] == plan.shortlist[0].knobs
        assert left is None or left in set_aside(path.parent)
