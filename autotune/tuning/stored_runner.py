"""Runs trials on the pool, and saves each record before the search sees it."""

import time
from collections.abc import Callable

from autotune.knobs.families.compile import COMPILE
from autotune.launch.pool import Pool
from autotune.spec.errors import RunFailed
from autotune.spec.record import Record
from autotune.spec.trial import Trial
from autotune.store.run_folder import RunFolder

# How long ranks may stay in one phase before the trial counts as hung:
_PATIENCE_AT_FIRST = 900.0  # nothing is known yet, and a large model takes minutes to build
_PATIENCE_FOR_COMPILE = 1800.0
_PATIENCE_IN_TRIALS = 5  # once a whole trial has been timed; another config can be several times slower
_MIN_PATIENCE = 60.0  # a loaded machine can pause a rank for a while
_SECONDS_TO_STOP = 150  # longer than a slot waits for a node
_POLL_SECONDS = 0.2


class StoredRunner:
    """The search's `Runner` on real devices. A record is on disk before the search acts on it."""

    def __init__(
        self, pool: Pool, folder: RunFolder, patience: float | None, is_overdue: Callable[[], bool] = lambda: False
    ) -> None:
        """`is_overdue` tells that the run must end, and can no longer wait for trials that do not stop."""
        self._is_overdue = is_overdue
        self._pool, self._folder = pool, folder
        self._patience = patience
        self._longest_trial = 0.0

    @property
    def slots(self) -> int:
        return self._pool.slots

    @property
    def free_cores(self) -> int:
        return self._pool.free_cores

    def leaves_a_core(self, trial: Trial) -> bool:
        """Tells whether a core would still be free for other work if this trial started now."""
        return self._pool.free_cores > self._pool.cores_for(trial)

    def start(self, number: int, trial: Trial) -> None:
        self._folder.begin_trial(number, trial)
        self._pool.start(number, trial, self._folder.trial_folder(number), self._patience_for(trial))

    def wait(self, seconds: float) -> Record | None:
        record = self._pool.wait(seconds)
        if record:
            self._folder.save_record(record)
            if record.status == "ok":
                self._longest_trial = max(self._longest_trial, record.seconds)
        return record

    def cancel(self) -> list[Record]:
        """Stops the running trials, and gives their records."""
        records = []
        give_up_at = time.monotonic() + _SECONDS_TO_STOP
        try:
            self._pool.cancel()
            while self._pool.running and time.monotonic() < give_up_at and not self._is_overdue():
                record = self.wait(_POLL_SECONDS)
                if record:
                    records.append(record)
        except RunFailed:  # the folder shows the remaining trials as cut off
            pass
        return records

    def skip(self, trial: Trial, record: Record) -> None:
        self._folder.begin_trial(record.number, trial)
        self._folder.save_record(record)

    def _patience_for(self, trial: Trial) -> float:
        if self._patience:
            return self._patience
        patience = _PATIENCE_AT_FIRST
        if self._longest_trial:
            patience = max(_MIN_PATIENCE, _PATIENCE_IN_TRIALS * self._longest_trial)
        if COMPILE.is_on(trial.knobs):
            patience = max(patience, _PATIENCE_FOR_COMPILE)
        return patience
