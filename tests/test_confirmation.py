import itertools
from types import SimpleNamespace

import false_wins
import pytest
from support import SHALLOW, TINY_JOB, make_space

import autotune
from autotune.knobs.build import build_trial
from autotune.report.summary import headline, sections
from autotune.search import same_model
from autotune.search.advisor import Advisor
from autotune.search.answer import conclude
from autotune.search.checks import check_trial
from autotune.search.confirm import Confirmation
from autotune.search.lengths import with_check
from autotune.spec.record import Record
from autotune.spec.stop import TIME_UP
from autotune.spec.trial import TrialLength

HEALTHY = [6.0, 5.5, 5.0]
CRASH = {"status": "failed", "reason": "NCCL error", "tokens_per_s": None}
RAN_OUT = {"status": "oom", "updates_done": 5, "peak_bytes": 900, "tokens_per_s": None}


def confirm(searched, speeds, peaks=(100, 100, 100), global_batch=8, changes=lambda candidate, trial, count: {}):
    """Candidate 0 is the baseline. `speeds` are each candidate's in the confirmation, launch after launch.

    `changes` gives other fields for a launch, of which `count` have gone before it for that candidate.
    """
    space = make_space(global_batch=global_batch, space={"knobs": {"micro_batch": [1, 2, 4]}})
    candidates, rounds = list(space.candidates()), [itertools.cycle(each) for each in speeds]
    records = [
        Record(
            number=i,
            knobs=candidates[i],
            status="ok",
            tokens_per_s=speed,
            peak_bytes=peaks[i],
            update_seconds=[space.setup.tokens_per_update / speed],
        )
        for i, speed in enumerate(searched)
    ]
    order, trials = [], []
    while trial := Confirmation(space, records).next_trial():
        i = candidates.index(trial.knobs)
        fields = {"status": "ok", "peak_bytes": peaks[i], "losses": HEALTHY} | trial.record_fields()
        fields["tokens_per_s"] = next(rounds[i]) if trial.purpose == "confirm" else 1
        fields["extrapolated"] = trial.micro_steps_left_out > 0
        records.append(Record(number=len(records), **fields | changes(i, trial, order.count(i))))
        order.append(i)
        trials.append(trial)
    confirmation = Confirmation(space, records)
    winner = confirmation.winner()
    outcome = conclude(Advisor.idle(space), records, TIME_UP, None, [])
    return SimpleNamespace(
        space=space, state=confirmation, winner=winner.found.number, order=order, trials=trials, outcome=outcome
    )


def test_a_clear_gain_takes_three_launches_which_also_show_the_fit_and_the_same_model():
    done = confirm([100, 200, 190], [[100.5], [199, 201]])
    assert (done.winner, done.order) == (1, [1, 0, 1])
    best, speed_up = done.outcome.best, done.outcome.speed_up
    assert best.confirmed and "as that of trial 0" in best.same_model
    assert 1.9 < speed_up.low < speed_up.ratio == pytest.approx(200 / 100.5, rel=1e-4) and speed_up.high < 2.1


def test_the_speed_up_owes_nothing_to_luck_in_the_search():
    done = confirm([100, 300, 290], [[99, 100, 101], [140, 141, 139], [198, 200, 202]])
    assert done.winner == 2  # the search's fastest was only lucky
    assert done.outcome.speed_up.ratio == pytest.approx(2, rel=0.01)


def test_a_close_result_on_a_quiet_machine_takes_five_launches():
    done = confirm([100, 104], [[101, 99.5], [103, 105, 104]])
    assert (done.winner, done.order) == (1, [1, 0, 1, 0, 1])


def test_the_users_config_stays_unless_it_is_clearly_beaten():
    done = confirm([100, 120], [[90, 100, 110], [115, 95, 105]])
    assert (done.winner, done.outcome.best.confirmed) == (0, True)
    assert headline(done.outcome).endswith("nothing clearly beat it")


def test_configs_that_tie_get_no_duel():
    done = confirm([100, 100.5], [[100], [100]])
    assert (done.winner, [trial.purpose for trial in done.trials]) == (0, ["confirm", "check"])


def test_among_four_equal_configs_another_wins_in_at_most_one_run_of_twenty():
    space = false_wins.four_configs()
    assert sum(false_wins.simulate(space, 0.05, 0, seed, trials=4)["won"] for seed in range(100)) <= 5


def test_nothing_is_said_to_beat_the_baseline_where_nothing_else_was_measured():
    assert headline(confirm([100], [[100]]).outcome).endswith("no other config was measured")


def test_a_fit_that_would_take_days_is_shown_at_a_bounded_count():
    done = confirm([1000, 2000], [[1000], [2000]], global_batch=4194304)
    assert max(trial.accumulation_run for trial in done.trials) == 16
    assert (done.winner, done.outcome.best.confirmed, done.outcome.best.fit_shown_at) == (1, False, 16)
    checks = next(section for section in sections(done.outcome) if section.title == "Checks")
    assert checks.lines[0] == "not confirmed: it ran with 16 of its 1,048,576 gradient accumulation steps"


@pytest.mark.parametrize(("crashes", "winner"), [(1, 1), (2, 2)])
def test_one_passing_fault_does_not_put_the_leader_out(crashes, winner):
    def crashing(candidate, trial, count):
        return CRASH if candidate == 1 and count < crashes else {}

    done = confirm([100, 300, 150], [[100], [300], [150]], changes=crashing)
    assert (done.winner, done.outcome.best.confirmed) == (winner, True)
    assert any("failed once, in trial 3: NCCL error" in note for note in done.outcome.notes) == (winner == 1)


def test_a_check_that_needs_more_memory_than_the_job_gets_a_launch_of_its_own():
    def running_out_in_checks(candidate, trial, count):
        return RAN_OUT | {"updates_done": 0} if trial.length.checked_updates else {}

    done = confirm([100, 300], [[100], [300]], changes=running_out_in_checks)
    cut_short = Confirmation(done.space, done.outcome.trials + done.outcome.confirmation[:1])
    assert cut_short.winner() is cut_short.baseline
    assert (done.winner, done.outcome.best.confirmed) == (1, True)
    assert "as that of trial 0" in done.outcome.best.same_model


def test_a_gain_that_the_first_round_contradicts_is_none():
    space = make_space(global_batch=8, space={"knobs": {"micro_batch": [1, 2]}})
    seen = zip([*space.candidates()] * 2, (100, 120, 100, 80), ("search", "search", "confirm", "confirm"), strict=True)
    records = [Record(number=i, knobs=k, status="ok", tokens_per_s=s, purpose=p) for i, (k, s, p) in enumerate(seen)]
    assert Confirmation(space, records).winner().found.knobs == space.baseline


def test_a_pinned_config_wins_though_the_baseline_is_faster():
    space = make_space(global_batch=8, set={"micro_batch": 2}, space={"knobs": {}})
    (pinned,) = space.candidates()
    records = [
        Record(number=0, knobs=space.baseline, status="ok", tokens_per_s=200),
        Record(number=1, knobs=pinned, status="ok", tokens_per_s=100),
    ]
    assert Confirmation(space, records).winner().found.knobs["micro_batch"] == 2


def test_among_ties_the_one_with_more_headroom_wins():
    assert confirm([100, 200, 199.5], [[100], [196, 200, 204], [194, 198, 202]], peaks=(10, 90, 50)).winner == 2


def test_a_finalist_that_runs_out_at_the_real_accumulation_gives_way():
    done = confirm([100, 300, 150], [[100], [300], [150]], changes=lambda i, *_: RAN_OUT if i == 1 else {})
    assert (done.winner, done.order.count(1)) == (2, 1)
    assert [(e.out.status, e.out.peak_bytes) for e in done.state.contenders.values() if e.out] == [("oom", 900)]


def test_a_loss_that_falls_differently_cannot_win():
    def learning_little(candidate, trial, count):
        return {"losses": [6.0, 5.9, 5.8]} if candidate == 1 else {}

    done = confirm([100, 300, 150], [[100], [300], [150]], changes=learning_little)
    assert done.winner == 2
    assert "as that of trial 0" in done.outcome.best.same_model


def test_without_a_reference_it_is_not_checked():
    done = confirm([100], [[100]])
    assert (done.winner, done.order, done.outcome.best.same_model) == (0, [0], "not checked")


@pytest.mark.parametrize("knobs", [{"zero_stage": 2, "offload_optimizer": "cpu"}, {"zero_stage": 3, "micro_batch": 2}])
def test_a_check_within_a_timed_launch_is_the_same_check_and_leaves_the_peak_as_it_was(bench, knobs):
    space = bench.space(knobs, model=SHALLOW | {"attention_dropout": 0.5}, global_batch=12)
    length = TrialLength(least_timed=1, most_timed=1)

    def run(trial):
        bench.start(trial)
        return bench.finish()

    alone, timed = run(check_trial(space.setup, space.baseline)), run(build_trial(space.setup, space.baseline, length))
    tight = build_trial(space.setup, space.baseline, length).model_copy(update={"memory_bytes": timed.peak_bytes})
    both = run(with_check(tight))
    assert (both.status, both.extrapolated, len(both.update_seconds)) == ("ok", False, 1), both.reason
    assert both.losses[: both.checked_updates] == pytest.approx(alone.losses, rel=1e-5)
    assert both.gradient_norms == pytest.approx(alone.gradient_norms, rel=1e-5)
    assert both.peak_bytes == pytest.approx(timed.peak_bytes, rel=1e-3)  # so the dropout is back, with its masks


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_healthy_configs_raise_no_alarm(bench, precision):
    def check(**knobs):
        space = make_space(bench.hardware, precision=precision, baseline=knobs)
        bench.start(check_trial(space.setup, space.baseline))
        return bench.finish()

    reference = check(zero_stage=1)
    assert same_model.can_be_reference(reference, precision)
    for knobs in (
        {"zero_stage": 0, "optimizer": "adamw_torch"},
        {"zero_stage": 3, "micro_batch": 2, "checkpointing": True},
    ):
        assert same_model.disagreement(check(**knobs), reference, precision) is None


def test_a_config_that_really_stops_learning_is_wrong(warm_ranks, tmp_path):
    # Stage 0 divides the gradients by this before it sends them in fp16, which leaves zeros. Stage 1 ignores it.
    base = {"gradient_predivide_factor": 1e8, "communication_data_type": "fp16"}
    base["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1}}  # so its weights still change
    space = {"knobs": {"zero_stage": [0, 1], "reduce_bucket_size": [9000]}}
    answer = autotune.tune(**TINY_JOB, base=base, space=space, out=tmp_path / "run").to_dict()
    assert (answer["baseline"]["status"], answer["best"]["knobs"]["zero_stage"]) == ("wrong", 1)
    assert "its loss fell by 0.00" in answer["baseline"]["reason"]


@pytest.mark.parametrize(("rate", "reason"), [(0, "weights did not change"), (1e30, "loss is not finite")])
def test_every_trial_checks_that_it_trains(bench, rate, reason):
    record = bench.run({"zero_stage": 0}, base={"optimizer": {"type": "AdamW", "params": {"lr": rate}}})
    assert (record.status, record.tokens_per_s) == ("wrong", None)
    assert reason in record.reason


def test_a_slow_trial_is_stopped_after_one_update(bench):
    record = bench.run({"zero_stage": 1}, length=TrialLength(best_seconds=1e-6, margin=0.1))
    assert (record.status, len(record.update_seconds)) == ("slow", 1)


def test_a_large_batch_is_extrapolated_from_a_few_micro_steps(bench):
    record = bench.run(
        {"zero_stage": 1}, global_batch=2000, length=TrialLength(most_accumulation=4, least_timed=1, most_timed=1)
    )
    steps = record.step_seconds
    assert (record.extrapolated, record.live["accumulation"]) == (True, 4)
    assert record.update_seconds[0] == pytest.approx(
        999 * steps["micro_step"] + steps["boundary_step"] + steps["update"], rel=0.1
    )
    assert record.tokens_per_s == pytest.approx(2000 * 32 / record.update_seconds[0])


def test_gathering_for_saving_counts_towards_the_peak(bench):
    record = bench.run({"param_persistence_threshold": 0}, length=TrialLength(gathers_weights=True, most_timed=1))
    assert record.status == "ok", record.reason
    assert 0 < record.phase_peak_bytes["save"] <= record.peak_bytes
