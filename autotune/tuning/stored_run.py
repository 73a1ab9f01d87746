"""Rebuilds what a run folder holds: its space, and its outcome also where it was killed or is still going on."""

import os

from autotune.knobs.space import Space
from autotune.spec.errors import BadInput
from autotune.spec.outcome import Outcome
from autotune.spec.setup import Setup
from autotune.spec.stop import StopCause, StopReason
from autotune.store.plan_folder import PlanFolder
from autotune.store.run_folder import RunFolder, StoredSpace

_KILLED = StopReason.of(StopCause.KILLED, "It was killed, or is still going on. The same command resumes it.")
_REBUILT = StopReason.of(
    StopCause.KILLED, "Its result.json is damaged, so this comes from its trials. The same command writes that again."
)


def save_space(folder: RunFolder, space: Space) -> None:
    """Stores a space with its setup, so that the run keeps both whatever a later release would make of its job."""
    folder.save_setup(space.setup)
    folder.save_space(StoredSpace(knobs=space.listing, baseline=space.given_baseline, set=space.given_pins))


def stored_space(folder: RunFolder, setup: Setup | None) -> Space | None:
    """Gives the space that the folder's run began with, or None if the run never got so far, or has lost it."""
    stored = folder.stored_space()
    if not stored or not setup:
        return None
    try:
        return Space(setup, stored.knobs, stored.baseline, stored.set)
    except (LookupError, TypeError, ValueError):  # its knobs and values were never checked as a job's are
        return None


def latest_outcome(folder: RunFolder) -> Outcome:
    """Gives the saved outcome, or one from the records if that is lost, or trials have ended since it was saved."""
    saved = folder.sound_outcome()
    space = stored_space(folder, folder.stored_setup()) if folder.has_newer_trials_than(saved) else None
    if not space:
        if not saved:
            raise _no_result(folder)
        return saved
    # These load Optuna, which opening a finished run should not wait for.
    from autotune.search.advisor import Advisor
    from autotune.search.answer import conclude
    from autotune.search.earlier_answer import no_poorer_than

    reason = _REBUILT if folder.has_outcome() and not saved else _KILLED
    return no_poorer_than(saved, conclude(Advisor.idle(space), folder.records(), reason, "interrupted", [], saved))


def _no_result(folder: RunFolder) -> BadInput:
    result = folder.path / "result.json"
    again = "Start the run again with the same `autotune run` command, which keeps its finished trials."
    if os.path.lexists(result):
        return BadInput(f"{result}: is damaged. {again}")
    if folder.trial_folders():
        return BadInput(f"{folder.path} has no result.json. {again}")
    if PlanFolder(folder.path).has_plan():
        return BadInput(f"{folder.path} holds a plan, and has no result.json. Give a run's --out folder.")
    return BadInput(f"{folder.path} has no result.json. Give a run's --out folder.")
