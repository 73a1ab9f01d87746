"""What a run takes over from the run of a similar job."""

import logging
from pathlib import Path

from autotune.spec.errors import BadInput
from autotune.spec.outcome import Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.task import Task
from autotune.store.run_folder import RunFolder
from autotune.tuning.stored_run import latest_outcome

_log = logging.getLogger(__name__)


def read_warm_start(folder: str | None) -> Outcome | None:
    """Gives the outcome of the run that `--warm-start` names."""
    if not folder:
        return None
    try:
        return latest_outcome(RunFolder(Path(folder)))
    except BadInput as error:
        raise BadInput(f"warm_start: {error}") from None


def earlier_trials(earlier: Outcome | None, setup: Setup) -> list[Record]:
    """Gives the earlier run's trials that trained: its winner, and then the fastest first."""
    if not earlier or not earlier.best or not earlier.setup:
        return []
    winner = earlier.best.number
    trained = [record for record in earlier.trials if record.trained]
    trained.sort(key=lambda record: (record.number != winner, -record.speed))
    differences = _other_training(earlier.setup, setup)
    if differences:
        _log.warning("warm_start: that run differs in %s, so only its knobs are used.", ", ".join(differences))
    elif earlier.setup.hardware.name == setup.hardware.name and earlier.setup.precision == setup.precision:
        return trained
    # Elsewhere only their knobs say anything. Without an estimate, the speed model passes over their times.
    return [record.model_copy(update={"estimate": None}) for record in trained]


def _other_training(earlier: Setup, setup: Setup) -> list[str]:
    """Names what the two jobs train differently, so that the times of one say nothing about the other."""
    earlier_task, task = earlier.task or Task(), setup.task or Task()
    keys = [key for key in Task.model_fields if key != "code" and getattr(earlier_task, key) != getattr(task, key)]
    if earlier.modelled.weights != setup.modelled.weights and "quantize" not in keys:
        keys.append("the weights' format")
    return keys
