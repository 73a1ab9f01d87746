"""Rebuilds what a run folder holds: its space, and its outcome also where it was killed or is still going on."""

from autotune.knobs.space import Space
from autotune.spec.outcome import Outcome
from autotune.spec.setup import Setup
from autotune.spec.stop import StopCause, StopReason
from autotune.store.run_folder import RunFolder, StoredSpace

_KILLED = StopReason.of(StopCause.KILLED, "It was killed, or is still going on. The same command resumes it.")


def save_space(folder: RunFolder, space: Space) -> None:
    """Stores a space with its setup, so that the run keeps both whatever a later release would make of its job."""
    folder.save_setup(space.setup)
    folder.save_space(StoredSpace(knobs=space.listing, baseline=space.given_baseline, set=space.given_pins))


def stored_space(folder: RunFolder, setup: Setup | None) -> Space | None:
    """Gives the space that the folder's run began with, or None if the run never got so far."""
    stored = folder.stored_space()
    return Space(setup, stored.knobs, stored.baseline, stored.set) if stored and setup else None


def latest_outcome(folder: RunFolder) -> Outcome:
    """Gives the saved outcome, or one from the records where trials have ended since it was saved."""
    saved = folder.outcome() if folder.has_outcome() else None
    space = stored_space(folder, folder.stored_setup()) if folder.has_newer_trials_than(saved) else None
    if not space:
        return saved or folder.outcome()
    # These load Optuna, which opening a finished run should not wait for.
    from autotune.search.advisor import Advisor
    from autotune.search.answer import conclude

    return conclude(Advisor.idle(space), folder.records(), _KILLED, "interrupted", [])
