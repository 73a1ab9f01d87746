"""On the recorded tables, the search makes the same trials for a fixed seed as it did when replay.json was written.

After a change to the search that is meant, record them again: `python scripts/freeze_release.py . replay`.
"""

import functools
import importlib.metadata
import json
from pathlib import Path

import pytest
from table import Replay, Table

RECORDED = json.loads((Path(__file__).parent / "released/replay.json").read_text())
RECORDED_OPTUNA = RECORDED["versions"]["optuna"]
INSTALLED_OPTUNA = importlib.metadata.version("optuna")

pytestmark = pytest.mark.skipif(
    RECORDED_OPTUNA.split(".")[:2] != INSTALLED_OPTUNA.split(".")[:2],
    reason=f"the trials were recorded with Optuna {RECORDED_OPTUNA}, and {INSTALLED_OPTUNA} may sample others",
)

read_table = functools.cache(Table)


def name_of(search):
    return f"{search['table']}-seed-{search['seed']}-budget-{search['budget']}"


def line_of(record, knob_names):
    """Describes a trial as replay.json does. A knob that was added since is left out."""
    values = [str(record.knobs.get(name, "-")) for name in knob_names]
    return " ".join([record.purpose, record.status, "launched" if record.launched else "skipped", *values])


@pytest.mark.parametrize("search", RECORDED["searches"], ids=name_of)
def test_the_search_makes_the_recorded_trials(search):
    replay = Replay(read_table(search["table"]), search["seed"])
    records = replay.search(trials=search["budget"], seed=search["seed"])[1]

    assert [line_of(record, search["varying_knobs"]) for record in records] == search["trials"]
    for record in records:
        assert {name: record.knobs.get(name) for name in search["constant_knobs"]} == search["constant_knobs"]
