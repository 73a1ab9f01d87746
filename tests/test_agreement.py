"""A search whose dry runs are not of what really runs."""

import pytest
from table import Replay, Table

from autotune.search.answer import conclude


class Mistaken(Replay):
    factor = 1.0

    def estimate(self, setup, knobs):
        found = super().estimate(setup, knobs)
        return found.with_peak(round(self.factor * found.peak_bytes)) if hasattr(found, "peak_bytes") else found


def outcome_with(factor):
    replay = Mistaken(Table("llama"), 0)
    replay.factor = factor
    advisor, records, reason = replay.search(trials=6, confirm=False)
    return advisor, conclude(advisor, records, reason, None, [])


@pytest.mark.parametrize("factor", [0.3, 1.2])
def test_dry_runs_that_a_trial_belies_are_neither_quoted_nor_obeyed(factor):
    advisor, outcome = outcome_with(factor)
    assert "They differ by more than 10%" in outcome.notes[0]
    assert all(record.estimate is None for record in [outcome.best, *outcome.trials])
    assert all(record.launched or record.status == "invalid" for record in outcome.trials)
    assert {effect.basis for effect in outcome.effects} <= {"measured"}
    assert advisor.gate.refusal(next(iter(advisor.explorer.found.values())).with_peak(1 << 50)) is None


def test_dry_runs_that_are_a_little_off_still_count():
    advisor, outcome = outcome_with(1.05)
    assert outcome.best.estimate
    assert advisor.gate.refusal(outcome.best.estimate.with_peak(1 << 50))
