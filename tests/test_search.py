"""The search on a table of real trials, replayed with its measured noise."""

import itertools
import statistics

import pytest
from support import GPU, make_space
from table import Replay, Table

from autotune.search.advisor import Advisor
from autotune.search.answer import conclude
from autotune.search.gate import Gate
from autotune.spec.estimate import Estimate, NoEstimate, Work
from autotune.spec.record import Record
from autotune.spec.stop import TIME_UP, StopCause


@pytest.fixture
def table():
    return Table("llama")


def launched(records):
    return [record for record in records if record.launched and record.purpose == "search"]


@pytest.fixture(scope="module")
def exhaustive_search():
    """Gives the records of a search with more trials than there are candidates, and why it ended."""
    _, records, reason = Replay(Table("llama"), 0).search(trials=1000, confirm=False)
    return records, reason


def test_an_exhaustive_search_skips_only_what_cannot_fit_and_repeats_no_work(table, exhaustive_search):
    records, reason = exhaustive_search
    skipped = [record for record in records if not record.launched]
    assert len(skipped) > 30
    assert {table.row(record.knobs)["status"] for record in skipped} == {"oom"}
    assert len({table.space.identity(record.knobs) for record in records}) == len(records)
    assert records[0].knobs == table.space.baseline
    assert reason.causes == (StopCause.EXHAUSTED,)


def test_slow_trials_are_stopped_early(exhaustive_search):
    records, _ = exhaustive_search
    slow = [record for record in launched(records)[:40] if record.status == "slow"]
    assert len(slow) > 10
    assert statistics.median(len(record.update_seconds) for record in slow) < 3


def test_without_a_budget_it_stops_by_itself_near_the_best(table):
    shares = []
    for seed in range(5):
        advisor, records, reason = Replay(table, seed).search(seed=seed)
        outcome = conclude(advisor, records, reason, None, [])
        assert reason.causes == (StopCause.CONVERGED,)
        assert outcome.speed_up.low > 1
        shares.append(table.share_of_best(outcome.best.knobs))
    assert statistics.fmean(shares) > 0.85


def test_a_best_config_that_no_single_knob_leads_to_is_mostly_found():
    table = Table("t5")  # where the first trials teach the wrong lesson
    searches = [Replay(table, seed).search(confirm=False)[1] for seed in range(12)]
    found = [max(table.share_of_best(record.knobs) for record in launched(records)) for records in searches]
    assert found.count(1) >= 6


def test_the_deadline_covers_confirmation(table):
    replay = Replay(table, 0)
    advisor, records, reason = replay.search(seconds=120)
    assert reason.causes == (StopCause.TIME_KEPT_TO_CONFIRM,)
    assert replay.seconds <= 120
    outcome = conclude(advisor, records, reason, None, [])
    assert outcome.best.confirmed and outcome.speed_up.low > 1


def test_a_thin_slice_is_found_at_once(table):
    peaks = sorted(row["estimate"]["peak_bytes"] for row in table.rows.values())
    table.setup = table.setup.model_copy(update={"memory_bytes": peaks[1]})
    for row in table.rows.values():
        row["status"] = "ok" if row["estimate"]["peak_bytes"] <= peaks[1] else "oom"
    _, records, _ = Replay(table, 0).search(trials=3, confirm=False)
    assert launched(records)[0].status == "oom"
    assert "ok" in [record.status for record in launched(records)]


def test_the_closest_candidate_is_launched_before_nothing_fits(table):
    table.setup = table.setup.model_copy(update={"memory_bytes": 1000})
    for row in table.rows.values():
        row["status"], row["peak_bytes"] = "oom", 1001
    advisor, records, reason = Replay(table, 0).search()
    outcome = conclude(advisor, records, reason, None, [])
    least = min(record.estimate.peak_bytes for record in records)
    assert (outcome.status, len(launched(records))) == ("nothing_fits", 2)
    assert (outcome.closest.needed_bytes, outcome.closest.missed_by_bytes) == (least, least - 1000)


def test_a_failed_dry_run_rejects_nothing(table):
    replay = Replay(table, 0)
    replay.estimate = lambda setup, knobs: NoEstimate("the shape that nonzero returns depends on the data")
    advisor, records, reason = replay.search(trials=12)
    outcome = conclude(advisor, records, reason, None, [])
    assert (outcome.status, len(outcome.trials), len(launched(records))) == ("ok", 12, 12)
    assert any("could not be dry-run" in note for note in outcome.notes)


def test_a_warm_start_tries_the_earlier_winner_first(table):
    _, earlier, _ = Replay(table, 0).search(trials=12, confirm=False)
    earlier = [record for record in launched(earlier) if record.tokens_per_s][::-1]
    _, records, _ = Replay(table, 1).search(trials=2, earlier=earlier, confirm=False)
    assert launched(records)[1].knobs == earlier[0].knobs


def test_effects_and_the_front(table):
    advisor, records, reason = Replay(table, 0).search(trials=30)
    outcome = conclude(advisor, records, reason, None, [])
    measured = {table.space.identity(record.knobs) for record in launched(records) if record.tokens_per_s}
    assert len(outcome.effects) >= 3
    for effect in outcome.effects:
        other = table.space.nearest(outcome.best.knobs | {effect.knob: effect.against})
        assert (effect.basis == "measured") == (table.space.identity(other) in measured)
        ours, theirs = (table.row(knobs) for knobs in (outcome.best.knobs, other))
        ours, theirs = (ours, theirs) if effect.basis == "measured" else (ours["estimate"], theirs["estimate"])
        assert effect.extra_bytes == ours["peak_bytes"] - theirs["peak_bytes"]
    front = [records[number] for number in outcome.front]
    assert [record.tokens_per_s for record in front] == sorted(record.tokens_per_s for record in front)
    assert [record.peak_bytes for record in front] == sorted(record.peak_bytes for record in front)


def test_measured_peaks_correct_the_gate():
    def needing(size, caveat=None):
        fields = {"peak_phase": "backward", "phase_peak_bytes": {}, "made_of": {}, "host_peak_bytes": 0}
        return Estimate(knobs={}, peak_bytes=size, work=Work(), predicted_seconds={}, caveat=caveat, **fields)

    gate = Gate(make_space(GPU, memory="1000B").setup)
    assert [gate.refusal(needing(size)) is None for size in (1020, 1100)] == [True, False]
    assert gate.refusal(needing(5000, caveat="compiled")) is None
    gate.learn(
        Record(number=0, knobs={}, status="ok", tokens_per_s=1, peak_bytes=460, cap_bytes=1020, estimate=needing(500))
    )
    assert [gate.refusal(needing(size)) is None for size in (1100, 1200)] == [True, False]


def test_pins_that_cannot_fit_end_as_nothing_fits(table):
    table.space.pins = {"micro_batch": 8, "checkpointing": False}
    table.space.values |= {name: [value] for name, value in table.space.pins.items()}
    advisor, records, reason = Replay(table, 0).search()
    outcome = conclude(advisor, records, reason, None, [])
    assert (outcome.baseline.status, outcome.status, outcome.closest.knobs["micro_batch"]) == ("ok", "nothing_fits", 8)


def test_a_confirmed_answer_stands_until_a_longer_search_has_been_confirmed(table):
    advisor, records, reason = Replay(table, 0).search(trials=6)
    before = conclude(advisor, records, reason, None, [])
    knobs = next(knobs for knobs in table.space.candidates() if knobs not in [record.knobs for record in records])
    records.append(Record(number=len(records), knobs=knobs, status="ok", tokens_per_s=2 * before.best.tokens_per_s))
    after = conclude(advisor, records, TIME_UP, None, [])
    assert (after.best, after.speed_up, len(after.trials)) == (before.best, before.speed_up, len(before.trials) + 1)


@pytest.mark.parametrize(
    ("status", "expected", "words"), [("wrong", "failed", "fits, but"), ("timeout", "nothing_fits", "may fit, but")]
)
def test_other_trouble_is_not_hidden_behind_nothing_fits(table, status, expected, words):
    first, second = itertools.islice(table.space.candidates(), 2)
    records = [Record(number=0, knobs=first, status=status, reason="why"), Record(number=1, knobs=second, status="oom")]
    outcome = conclude(Advisor.idle(table.space), records, TIME_UP, None, [])
    assert (outcome.status, words in outcome.reason + str(outcome.notes)) == (expected, True)


def test_one_low_reading_of_the_cap_rules_nothing_out(table):
    gate, estimate = Gate(table.setup), Replay(table, 0).estimate(table.setup, table.space.baseline)
    for cap in (2 * estimate.peak_bytes, 1):
        gate.learn(Record(number=0, knobs={}, status="oom", cap_bytes=cap))
    assert gate.refusal(estimate) is None
