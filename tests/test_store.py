"""Run folders: what a job may take over, and what is filled in for the files of 0.1.0, which said it only in words."""

import json

import pytest
from support import RECORDED, make_space

from autotune.spec.notes import NoteKind
from autotune.spec.stop import StopCause
from autotune.store.run_folder import RunFolder
from autotune.tuning.stored_run import save_space, stored_space

RELEASED_RESULT = json.loads((RECORDED / "result.json").read_text())


def outcome_with(folder, **changes):
    (folder / "result.json").write_text(json.dumps(RELEASED_RESULT | changes))
    return RunFolder(folder).outcome()


@pytest.mark.parametrize(
    ("status", "reason", "cause"),
    [
        ("ok", "its 6 trials were spent, and then the time was up", StopCause.TIME_UP),
        ("ok", "the rest of the time was needed to confirm", StopCause.TIME_KEPT_TO_CONFIRM),
        ("failed", "The workload is broken whatever the config: ValueError", StopCause.ERROR),
        ("ok", "its 6 trials were spent", StopCause.UNKNOWN),
    ],
)
def test_a_released_result_gets_its_cause(tmp_path, status, reason, cause):
    assert outcome_with(tmp_path, status=status, reason=reason).stop_causes == [cause]


def test_a_released_note_on_another_optimizer_is_still_known(tmp_path):
    notes = ["Another optimizer: Lion in place of AdamW, which changes what is learned.", "The global batch is 16."]
    outcome = outcome_with(tmp_path, notes=notes)
    assert (outcome.notes, outcome.note_kinds) == (notes, [NoteKind.OTHER_ALGORITHM, NoteKind.UNKNOWN])


def test_a_released_record_gets_its_broken_op_and_its_caveats_cause(tmp_path):
    stored = RELEASED_RESULT["trials"][0]
    caveat = "compiled code cannot be dry-run, so these are the figures without compile"
    changes = {
        "reason": "DeepSpeed's FusedAdamBuilder failed (see logs/ray.log): no nvcc",
        "estimate": stored["estimate"] | {"caveat": caveat},
    }
    (tmp_path / "trials/0000").mkdir(parents=True)
    (tmp_path / "trials/0000/record.json").write_text(json.dumps(stored | changes))
    (record,) = RunFolder(tmp_path).records()
    assert record.broken_op == "FusedAdamBuilder"
    assert (record.estimate.caveat, record.estimate.caveat_cause) == (caveat, "compiled code cannot be dry-run")


def test_a_job_that_takes_over_a_folder_without_trials_inherits_no_space(tmp_path):
    folder, space = RunFolder(tmp_path), make_space(set={"zero_stage": 3})
    with folder.claimed({"set": {"zero_stage": 3}}):
        save_space(folder, space)
    assert stored_space(folder, space.setup).pins == {"zero_stage": 3}
    with folder.claimed({"set": {"zero_stage": 1}}):
        assert stored_space(folder, space.setup) is None


def test_a_job_that_leaves_out_a_stored_key_is_another_job(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.claimed({"seed": 0, "a_later_key": "set"}):
        assert folder.differences({"seed": 0}) == ["a_later_key"]
