"""A run folder's outcome, also where its run was killed or is still going on."""

from autotune.spec.outcome import Outcome
from autotune.store.run_folder import RunFolder


def latest_outcome(folder: RunFolder) -> Outcome:
    saved = folder.outcome() if (folder.path / "result.json").is_file() else None
    if not folder.has_newer_trials_than(saved) or not (space := folder.stored_space()):
        return saved or folder.outcome()
    from autotune.search.advisor import Advisor
    from autotune.search.answer import conclude

    reason = "It was killed, or is still going on. The same command resumes it."
    return conclude(Advisor.idle(space), folder.records(), reason, "interrupted", [])
