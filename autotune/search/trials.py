"""The trials of one run: numbers them, starts them and collects their records."""

from collections.abc import Callable
from typing import Protocol

from autotune.search.budget import Budget
from autotune.spec.record import Record, Status
from autotune.spec.trial import Trial

_POLL_SECONDS = 0.2


class Runner(Protocol):
    """Runs trials and keeps their records. A recorded table can stand in for real devices."""

    @property
    def slots(self) -> int:
        """How many trials can run side by side."""

    @property
    def free_cores(self) -> int:
        """How many of this machine's cores no running trial holds."""

    def start(self, number: int, trial: Trial) -> None:
        """Starts a trial in a free slot."""

    def wait(self, seconds: float) -> Record | None:
        """Gives the record of a trial that ends within `seconds`."""

    def cancel(self) -> list[Record]:
        """Stops the running trials, and gives their records."""

    def skip(self, trial: Trial, record: Record) -> None:
        """Keeps the record of a trial that was decided without running."""


class Trials:
    """Numbers a run's trials, starts them within the budget, and adds their records to `records`."""

    def __init__(
        self, runner: Runner, budget: Budget, records: list[Record], on_record: Callable[[Record], None]
    ) -> None:
        self.runner, self.budget, self.records = runner, budget, records
        self.running = 0
        self.listeners = [on_record]  # each is told of every new record, in this order
        self._next_number = max((record.number + 1 for record in records), default=0)

    def start(self, trial: Trial) -> None:
        """Starts a trial, unless the budget says stop."""
        self.budget.check()
        self.runner.start(self._take_number(), trial)
        self.running += 1

    def collect(self) -> Record | None:
        """Gives the record of a trial that has ended, after a short wait at most."""
        self.budget.check()
        record = self.runner.wait(_POLL_SECONDS)
        if record:
            self.running -= 1
            self._add(record)
        return record

    def run(self, trial: Trial, meanwhile: Callable[[Trial], None] = lambda trial: None) -> Record:
        """Runs one trial to its end. `meanwhile` is called once it has started."""
        self.start(trial)
        meanwhile(trial)
        record = None
        while not record:
            record = self.collect()
        return record

    def skip(self, trial: Trial, status: Status, reason: str) -> None:
        """Records a trial that is not launched."""
        fields = {"number": self._take_number(), "status": status, "launched": False, "reason": reason}
        record = Record.model_validate(fields | trial.record_fields())
        self.runner.skip(trial, record)
        self._add(record)

    def cancel(self) -> None:
        """Stops the running trials."""
        if not self.running:
            return
        for record in self.runner.cancel():
            self._add(record)
        self.running = 0

    def _take_number(self) -> int:
        self._next_number += 1
        return self._next_number - 1

    def _add(self, record: Record) -> None:
        self.records.append(record)
        for listener in self.listeners:
            listener(record)
