"""Lets a job's timed trials and the page's estimates take turns, where both need the same CPU cores.

They run in different processes, so they agree through lock files in the service's folder.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from autotune.spec.record import Record
from autotune.spec.trial import Trial
from autotune.tuning.stored_runner import StoredRunner


class Turns:
    """One process's side of the agreement."""

    def __init__(self, service_folder: Path) -> None:
        self._cores = filelock.FileLock(service_folder / ".cores.lock")
        self._estimate_is_next = filelock.FileLock(service_folder / ".estimate.lock")
        self._job_cannot_wait = filelock.FileLock(service_folder / ".confirming.lock")

    @contextlib.contextmanager
    def for_an_estimate(self) -> Iterator[None]:
        """Waits for the trials that hold the cores, and keeps further ones from taking them."""
        with self._job_cannot_wait:
            pass  # that job has ended now
        with self._estimate_is_next, self._cores:
            yield

    def must_make_way(self) -> bool:
        """Tells an estimate that a job needs the cores at once."""
        try:
            with self._job_cannot_wait.acquire(blocking=False):
                return False
        except filelock.Timeout:
            return True

    def take_for_a_trial(self, can_wait: bool) -> bool:
        """Takes the cores if they are free, and tells whether it did.

        A trial that can wait lets an estimate go first. One that cannot sends estimates away until its process ends.
        """
        try:
            if can_wait:
                with self._estimate_is_next.acquire(blocking=False):
                    self._cores.acquire(blocking=False)
            else:
                self._job_cannot_wait.acquire(blocking=False)
                self._cores.acquire(blocking=False)
        except filelock.Timeout:
            return False
        return True

    def give_back(self) -> None:
        """Frees the cores, however many trials took them."""
        self._cores.release(force=True)


class TakingTurns:
    """A search's runner that holds back a trial which needs every core, for as long as an estimate runs."""

    def __init__(self, runner: StoredRunner, turns: Turns, tell: Callable[[Trial, bool], None]) -> None:
        """`tell` is given each trial that is due, and whether it is held back."""
        self._runner, self._turns, self._tell = runner, turns, tell
        self._held_back: list[tuple[int, Trial]] = []
        self._using_the_cores: set[int] = set()  # the numbers of running trials
        turns.give_back()  # a runner before this one may have lost its machine in a trial

    @property
    def slots(self) -> int:
        return self._runner.slots

    @property
    def free_cores(self) -> int:
        return self._runner.free_cores

    def start(self, number: int, trial: Trial) -> None:
        self._held_back.append((number, trial))
        self._start_what_may()

    def wait(self, seconds: float) -> Record | None:
        self._start_what_may()
        record = self._runner.wait(seconds)
        if record:
            self._using_the_cores.discard(record.number)
            self._give_back_if_unused()
        return record

    def cancel(self) -> list[Record]:
        self._held_back.clear()
        records = self._runner.cancel()
        self._using_the_cores.clear()
        self._give_back_if_unused()
        return records

    def skip(self, trial: Trial, record: Record) -> None:
        self._runner.skip(trial, record)

    def _start_what_may(self) -> None:
        while self._held_back:
            number, trial = self._held_back[0]
            may_start = self._runner.leaves_a_core(trial) or self._take_the_cores(number, trial)
            self._tell(trial, not may_start)
            if not may_start:
                return
            self._runner.start(*self._held_back.pop(0))

    def _take_the_cores(self, number: int, trial: Trial) -> bool:
        # The confirmation is planned to end just before the deadline, so it has no time to give away.
        if not self._turns.take_for_a_trial(can_wait=not trial.confirms):
            return False
        self._using_the_cores.add(number)
        return True

    def _give_back_if_unused(self) -> None:
        if not self._using_the_cores:
            self._turns.give_back()
