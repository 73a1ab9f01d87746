"""A run keeps its deadline and uses it, on simulated GPUs and on a table of real trials."""

import functools
import math
import statistics

import pytest
import simulated
from table import Replay, Table
from virtual import Job, Truth

from autotune.search.advisor import Advisor
from autotune.search.answer import conclude
from autotune.search.budget import Budget
from autotune.search.course import Course
from autotune.search.lengths import fit_trial
from autotune.search.trials import Trials
from autotune.spec.record import Record
from autotune.spec.stop import TIME_UP

job_named = functools.cache(Job)


def run(name, minutes, seed=0):
    job = job_named(name)
    done = simulated.run_today(job, Truth(job, seed), seed, 60 * minutes or None)
    done.launched = [record for record in done.records if record.launched]
    return done


def outcome_of(done):
    return conclude(done.advisor, done.records, done.reason or TIME_UP, None, [])


@pytest.mark.parametrize(("name", "minutes"), [("7b", 10), ("7b-batch-512", 15), ("70b", 30)])
def test_the_answer_is_confirmed_checked_and_explained_inside_the_deadline(name, minutes):
    done = run(name, minutes)
    outcome = outcome_of(done)
    assert 0.7 * minutes < done.machine.now / 60 < minutes
    assert (outcome.best.confirmed, outcome.best.same_model != "not checked", bool(outcome.effects)) == (True,) * 3
    assert all(record.finished for record in done.launched)
    assert sum(record.confirms for record in done.launched) <= 5


def test_the_only_challenger_runs_to_its_end_though_no_time_is_left_to_confirm_it():
    done = run("7b", 2.8)
    assert [(record.purpose, record.trained) for record in done.launched] == [("search", True)] * 2
    assert not outcome_of(done).best.confirmed


def test_the_first_challenger_is_a_sure_fit():
    done = run("70b", 30)
    assert done.launched[0].status == "oom"
    assert done.launched[1].estimate.peak_bytes < 0.95 * done.launched[1].cap_bytes
    assert any(record.estimate.step_seconds < done.launched[1].estimate.step_seconds for record in done.launched[2:])


@pytest.mark.parametrize(("minutes", "is_tried"), [(10, False), (30, True)])
def test_compile_is_tried_only_where_the_time_pays_for_it(minutes, is_tried):
    outcome = outcome_of(run("7b", minutes))
    assert any(record.knobs["compile"] for record in outcome.trials) == is_tried
    assert any(note.startswith("Compile was left out") for note in outcome.notes) != is_tried


def test_a_compiled_config_that_leads_by_chance_does_not_halve_the_search():
    assert all(run("7b", 30, seed).machine.now > 26 * 60 for seed in (1, 2))


def test_the_time_left_that_is_shown_covers_the_confirmation():
    replay, shown = Replay(Table("llama"), 0), []
    advisor = Advisor(replay.table.space, replay.estimate, lambda: replay.free_cores, clock=lambda: replay.seconds)

    def show(record):
        if record.launched:
            shown.append((record.purpose, replay.seconds, course.seconds_left()))

    course = Course(advisor, Trials(replay, Budget(4, None, lambda: replay.seconds), [], show))
    course.run()
    purposes = [purpose for purpose, _, _ in shown]
    assert purposes[:5] == ["search"] * 4 + ["confirm"]
    _, search_ended, left_then = shown[3]
    assert 0.5 < left_then / (replay.seconds - search_ended) < 3
    assert all(left > 0 for _, _, left in shown[:-1])


def test_noise_between_launches_is_found_though_there_is_none_within_them():
    table = Table("llama")
    table.within_runs = 0.001
    advisors = [Replay(table, seed).search(confirm=False)[0] for seed in range(5)]
    found = statistics.median(advisor.launches.noise().deviation for advisor in advisors)
    assert 0.5 < found / table.between_runs < 1.5


@pytest.mark.parametrize(("knobs", "warm_up"), [({}, 1), ({"compile": True}, 2)])
def test_a_long_second_update_is_timed_unless_it_may_compile_again(knobs, warm_up):
    space = job_named("70b").space
    found = Record(number=0, knobs=space.baseline | knobs, status="ok", update_seconds=[60])
    assert fit_trial(space.setup, found, math.inf).length.warm_up == warm_up
