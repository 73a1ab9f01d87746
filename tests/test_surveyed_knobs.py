"""What a survey reports of knobs that came after the first release."""

import pytest
from support import make_space

from autotune import BadInput
from autotune.inputs.command.script_job import surveyed
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job
from autotune.knobs.kinds import WordKnob
from autotune.knobs.registry import KNOBS
from autotune.spec.workload import Launch, Script, Survey


class LaterKnob(WordKnob):
    name = "later_knob"
    meaning = "A knob that a later release adds."
    words = ("stock", "chunked")


@pytest.fixture
def survey(monkeypatch):
    """Gives the inputs of a script whose survey reported these knobs."""

    def inputs_after(knobs, pinned=None, default="stock", **keys):
        knob = LaterKnob()
        knob.default = default
        monkeypatch.setitem(KNOBS, knob.name, knob)
        seen = Survey(
            framework="trainer",
            ds_config={"train_batch_size": 4},
            facts=make_space().setup.facts,
            knobs={"compile": False, "checkpointing": True} | knobs,
            pinned=pinned or {},
        )
        script = Script(launch=Launch(target="train.py", folder="."), survey=seen)
        return surveyed(Inputs.read(Job(command="python -m train", **keys)), script, on_cpu=True)

    return inputs_after


@pytest.mark.parametrize(("default", "other"), [("stock", "chunked"), (False, True), (True, False), (0, 4), (1, 0)])
def test_an_optional_knob_is_in_the_baseline_only_if_the_script_sets_it(survey, default, other):
    assert survey({"later_knob": default}, default=default).job.baseline == {"checkpointing": True}
    assert survey({"later_knob": other}, default=default).job.baseline == {"checkpointing": True, "later_knob": other}


def test_knobs_that_are_no_part_of_the_job_change_nothing(survey):
    plain = survey({})
    later = survey({"unknown": "x", "later_knob": "stock"}, {"unknown": "it is", "later_knob": "it is"})
    assert (later.job, later.listing, later.notes) == (plain.job, plain.listing, plain.notes)


def test_an_optional_knob_that_the_job_asks_for_can_be_pinned_by_the_script(survey):
    reported = {"knobs": {"later_knob": "stock"}, "pinned": {"later_knob": "the model has its own"}}
    inputs = survey(**reported, space={"knobs": {"later_knob": "auto"}})
    assert inputs.listing == {}
    assert "later_knob is pinned at stock: the model has its own." in inputs.notes
    with pytest.raises(BadInput, match="later_knob=chunked cannot take effect"):
        survey(**reported, set={"later_knob": "chunked"})
