"""Optuna's samplers steer the trials, on a table of real ones."""

import optuna
import pytest
from support import TINY_JOB
from table import Replay, Table

import autotune
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.search.informed import InformedSampler
from autotune.spec.stop import StopCause


@pytest.fixture(scope="module")
def table():
    return Table("llama")


def launched(records):
    return [record for record in records if record.launched]


@pytest.mark.parametrize("name", ["informed", "tpe", "random"])
def test_the_study_proposes_the_trials_and_is_told_every_result_and_constraint(table, name, monkeypatch):
    asked, ask = [], optuna.Study.ask
    monkeypatch.setattr(optuna.Study, "ask", lambda study: asked.append((study, ask(study))) or asked[-1][1])
    advisor, records, _ = Replay(table, 0).search(trials=8, confirm=False, sampler=name)
    study = advisor.steering.study
    kinds = {"informed": InformedSampler, "tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
    assert type(study.sampler) is kinds[name]
    drawn = [table.space.nearest(trial.params) for its, trial in asked if its is study]
    assert len(launched(records)) == 8
    assert all(record.knobs in drawn for record in launched(records)[1:])
    told = {table.space.identity(table.space.nearest(trial.params)): trial for trial in reversed(study.trials)}
    for record in records:
        trial = told[table.space.identity(record.knobs)]
        assert trial.value == record.speed if record.trained else trial.value < 0
        assert (trial.constraints["fits"] > 0) == record.out_of_memory
    assert {record.status for record in records if not record.launched} == {"oom"}  # dry runs guard every sampler


def test_any_sampler_of_optuna_can_steer_to_its_end(table):
    grid = {name: values[-1:] for name, values in table.space.values.items() if len(values) > 1} | {
        "micro_batch": [1, 2]
    }
    _, records, reason = Replay(table, 0).search(confirm=False, sampler=optuna.samplers.GridSampler(grid))
    assert sorted(record.knobs["micro_batch"] for record in records[1:]) == [1, 2]
    assert reason.causes == (StopCause.EXHAUSTED,)


def test_a_sampler_that_cannot_draw_the_knobs_is_told_their_names(table):
    with pytest.raises(autotune.RunFailed, match=r"GridSampler could not draw.*zero_stage, micro_batch"):
        Replay(table, 0).search(sampler=optuna.samplers.GridSampler({"batch": [1]}))


def test_a_sampler_makes_another_job_unless_it_is_the_default():
    def folder(**options):
        return Inputs.read(read_job(None, TINY_JOB | options)).folder()

    assert folder() == folder(sampler="Informed") != folder(sampler="TPE")
    assert folder(sampler=optuna.samplers.QMCSampler()) == folder(sampler=optuna.samplers.QMCSampler()) != folder()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": "tpee"}, "sampler: .*tpe"),
        ({"sampler": optuna.samplers.TPESampler}, r"such as TPESampler\(\)"),
        ({"sampler": optuna.samplers.TPESampler(), "server": "127.0.0.1:9"}, "cannot be sent to a service"),
    ],
)
def test_a_sampler_that_cannot_be_used_is_refused(options, words, tmp_path):
    with pytest.raises(autotune.BadInput, match=words):
        autotune.tune(**TINY_JOB, **options, out=tmp_path / "run")
