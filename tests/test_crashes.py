"""A search steers round a knob that crashes, on a table of real trials."""

import pytest
from table import Replay, Table

from autotune.knobs.registry import describe
from autotune.search.answer import conclude
from autotune.spec.errors import RunFailed
from autotune.spec.record import Record


class Crashing(Replay):
    def __init__(self, crashes, status="failed"):
        super().__init__(Table("llama"), 0)
        self._crashes, self._status = crashes, status

    def start(self, number, trial):
        super().start(number, trial)
        if self._crashes(trial.knobs):
            reason = f"RuntimeError: rank {number} hit an illegal instruction"
            self._record = Record(number=number, status=self._status, reason=reason, **trial.record_fields())


@pytest.mark.parametrize("sampler", ["informed", "random"])
@pytest.mark.parametrize(
    ("knob", "values"),
    [
        ("attention", ["sdpa"]),
        ("reduce_bucket_size", [36864]),
        ("checkpointing", [False]),
        ("zero_stage", [2, 3]),
        ("zero_stage", [1, 2]),
    ],
)
def test_a_guilty_knob_is_avoided_and_named(knob, values, sampler):
    advisor, records, reason = Crashing(lambda knobs: knobs.get(knob) in values).search(trials=12, sampler=sampler)
    outcome = conclude(advisor, records, reason, None, [])
    assert (outcome.status, outcome.best.confirmed) == ("ok", True)
    assert 1 <= sum(record.status == "failed" for record in records) <= 3 * len(values)
    accused = " ".join(note.partition(", with which nothing has trained")[0] for note in outcome.notes[: len(values)])
    assert all(describe({knob: value}) in accused for value in values)


@pytest.mark.parametrize("status", ["failed", "timeout"])
def test_a_workload_is_broken_once_its_crashes_share_no_knob(status):
    replay = Crashing(lambda knobs: True, status)
    with pytest.raises(RunFailed, match="broken whatever the config: RuntimeError"):
        replay.search(trials=100)
    assert len(replay.history) <= 3
