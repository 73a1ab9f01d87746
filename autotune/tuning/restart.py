"""Guards the trials and the answer of a run against the machine on which it is started again."""

from autotune.spec.errors import BadInput
from autotune.spec.outcome import Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.trial import Trial
from autotune.store.damage import read_if_sound
from autotune.store.run_folder import RunFolder

_CRASHES = ("failed", "timeout")


def excuse_crashes(folder: RunFolder, earlier: Outcome | None) -> Record | None:
    """Blames the machine if a run had an answer, and since then all trials have crashed, of configs that trained too.

    Those configs' trials then count as interrupted, so they put no contender out, and run again. Gives one of them.
    """
    if not earlier or earlier.status != "ok":
        return None
    known = {record.number for record in (*earlier.trials, *earlier.confirmation)}
    new = [record for record in folder.records() if record.number not in known and record.launched and record.finished]
    if any(record.status not in _CRASHES for record in new):
        return None
    repeats = [record for record in new if record.purpose != "search"]
    for record in repeats:
        folder.save_record(record.model_copy(update={"status": "interrupted"}))
    return repeats[0] if repeats else None


def check_trials_are_comparable(folder: RunFolder, setup: Setup) -> None:
    """Refuses a setup that was worked out afresh in the place of a lost one, if the folder's trials had another."""
    trials = (read_if_sound(path / "trial.json", Trial) for path in folder.trial_folders())
    first = next(filter(None, trials), None)
    if not first:
        return
    before = {"device": first.device, "gpus": first.gpus, "precision": first.precision, "seq_len": first.seq_len}
    now = {"device": setup.hardware.device, "gpus": setup.gpus, "precision": setup.precision, "seq_len": setup.seq_len}
    for name in before:
        if before[name] != now[name]:
            folder.forget_setup()
            raise BadInput(
                f"out: the trials in {folder.path} ran with {name} {before[name]}, and this is {now[name]}. "
                "Their speeds cannot be compared. Give another --out."
            )
