"""Starting a finished run or plan again never makes its result poorer."""

import shutil
import signal
from pathlib import Path

import pytest
from released_support import NO_TIME, command_line, read_json, use_installed_versions
from support import SHALLOW, TINY_JOB

import autotune
from autotune.search.confirm import standing_confirmation
from autotune.search.trials import Trials
from autotune.spec.record import Record
from autotune.store.run_folder import RunFolder
from autotune.tuning import run
from autotune.tuning.stored_run import stored_space
from autotune.tuning.stored_runner import StoredRunner

RUN = Path("runs/finished")
ANSWER = ("status", "best", "baseline", "speed_up", "effects", "timeline", "advice", "closest")


def outputs(folder):
    names = ("result.json", "ds_config.json", "trials.csv", "plan.json", "planned_ds_config.json", "report.html")
    return {name: Path(folder, name).read_text() for name in names if Path(folder, name).exists()}


def answer_in(content):
    return {name: content[name] for name in ANSWER}


def after_the_first_call(monkeypatch, owner, name, action):
    method = getattr(owner, name)

    def acting(*arguments):
        monkeypatch.setattr(owner, name, method)
        value = method(*arguments)
        action()
        return value

    monkeypatch.setattr(owner, name, acting)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def fail(*_):
    raise autotune.RunFailed("The driver is gone.")


@pytest.fixture
def finished(warm_ranks, release):
    """Gives the result of a finished run, as today's code writes it."""
    use_installed_versions(RUN)
    content = autotune.tune("finished.yaml", quiet=True).to_dict()
    assert content["timeline"] and content["effects"] and content["best"]["confirmed"]
    return content


def test_a_start_that_adds_no_trial_changes_no_file(finished, monkeypatch, capsys):
    before = outputs(RUN)
    for options in (["--time", NO_TIME], ["--trials", 1]):
        assert command_line("run", "finished.yaml", *options)[0] == 0
        assert outputs(RUN) == before

    after_the_first_call(monkeypatch, run.Run, "_find_place", press_ctrl_c)
    assert command_line("run", "finished.yaml", "--trials", 8)[0] == 130
    assert outputs(RUN) == before

    monkeypatch.setattr(run, "Pool", fail)
    assert command_line("run", "finished.yaml", "--trials", 8)[0] == 0
    assert "This start did not finish: The driver is gone." in capsys.readouterr().err
    assert outputs(RUN) == before


def test_a_longer_search_that_is_interrupted_or_killed_keeps_the_answer(finished, monkeypatch):
    result_before = (RUN / "result.json").read_text()
    after_the_first_call(monkeypatch, Trials, "start", press_ctrl_c)

    content = autotune.tune("finished.yaml", trials=8, quiet=True).to_dict()

    assert len(content["trials"]) > len(finished["trials"])
    assert answer_in(content) == answer_in(finished)
    (RUN / "result.json").write_text(result_before)  # as a kill would have left it
    assert answer_in(autotune.load(RUN).to_dict()) == answer_in(finished)


def test_a_machine_on_which_every_trial_crashes_puts_no_finalist_out(warm_ranks, release, monkeypatch):
    use_installed_versions(RUN)
    for path in [RUN / "result.json", *sorted(RUN.glob("trials/*"))[6:]]:  # which leaves one round of three
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = autotune.tune("finished.yaml", time=NO_TIME, quiet=True).to_dict()
    assert (before["status"], before["best"]["confirmed"]) == ("ok", True)
    start = StoredRunner.start

    def start_broken(runner, number, trial):
        start(runner, number, trial.model_copy(update={"model": trial.model | {"num_key_value_heads": 3}}))

    monkeypatch.setattr(StoredRunner, "start", start_broken)
    after = autotune.tune("finished.yaml", quiet=True).to_dict()

    assert (after["status"], after["best"]) == ("ok", before["best"])
    assert {record["status"] for record in after["confirmation"][2:]} == {"interrupted"}
    assert read_json(RUN / "ds_config.json") == before["best"]["ds_config"]


def test_a_confirmation_that_was_cut_short_stands_until_a_new_one_is_as_far(release):
    folder = RunFolder(RUN)
    space, records = stored_space(folder, folder.stored_setup()), folder.records()[:7]
    before = standing_confirmation(space, records)
    assert before.next_trial()
    knobs = next(knobs for knobs in space.candidates() if knobs not in [record.knobs for record in records])
    faster = Record(number=7, knobs=knobs, status="ok", tokens_per_s=2 * before.winner().found.speed)

    after = standing_confirmation(space, [*records, faster])

    assert vars(after.winner()) == vars(before.winner())
    assert after.winner().is_confirmed


def test_nothing_fits_keeps_its_advice(warm_ranks):
    job = TINY_JOB | {"memory": "100KB", "trials": 1, "model": SHALLOW, "space": {"knobs": {}}, "out": "run"}
    with pytest.raises(autotune.NothingFits):
        autotune.tune(**job, quiet=True)
    before = outputs("run")
    assert "A shorter sequence does not help." in read_json("run/result.json")["advice"]

    with pytest.raises(autotune.NothingFits):
        autotune.tune(**job, time=NO_TIME, quiet=True)

    assert outputs("run") == before


def test_a_plan_gives_way_only_to_one_as_full_or_to_another_question(warm, release):
    space = {"knobs": {"zero_stage": [1], "micro_batch": [1, 2, 4], "overlap_comm": [False, True]}}
    job = {"space": space, "out": "plan"}
    full = autotune.plan("plan.yaml", **job)
    before = outputs("plan")

    for options in ({"time": NO_TIME}, {"trials": 1}):
        again = autotune.plan("plan.yaml", **job, **options)
        assert (again.shortlist, again.dry_runs) == (full.shortlist, full.dry_runs)
        assert "the plan that the folder already had" in again.notes[-1]
        assert outputs("plan") == before

    other = autotune.plan("plan.yaml", **job, set={"micro_batch": 2}, trials=1)
    assert other.dry_runs < full.dry_runs
    assert read_json("plan/planned_ds_config.json")["train_micro_batch_size_per_gpu"] == 2


def test_a_released_plan_is_kept_in_its_default_folder(release):
    (path,) = Path("runs").glob("*-plan/plan.json")
    before = read_json(path)
    assert autotune.plan("plan.yaml", time=NO_TIME).dry_runs == before["dry_runs"]
    with pytest.raises(autotune.RunFailed, match="The time was up"):
        autotune.plan("plan.yaml", time=NO_TIME, gpu="H100")


def test_a_released_plan_gives_way_to_a_complete_one_whatever_its_dry_runs(warm, release):
    (path,) = Path("runs").glob("*-plan/plan.json")
    path.write_text(path.read_text().replace('"dry_runs":2,', '"dry_runs":999,'))
    assert autotune.plan("plan.yaml", time=NO_TIME).dry_runs == 999
    assert autotune.plan("plan.yaml").dry_runs == read_json(path)["dry_runs"] < 999
