"""The trials of one run: numbers them, starts them and collects their records."""

from collections.abc import Callable
from typing import Protocol

from autotune.search.budget import Budget
from autotune.spec.record import Record
from autotune.spec.trial import Trial

_POLL_SECONDS = 0.2


class Runner(Protocol):
    """Runs trials and keeps their records. A recorded table can stand in for real devices."""

    @property
    def slots(self) -> int: ...

    @property
    def free_cores(self) -> int:
        """Of this machine, that no running trial holds."""

    def start(self, number: int, trial: Trial) -> None: ...

    def wait(self, seconds: float) -> Record | None: ...

    def cancel(self) -> list[Record]: ...

    def skip(self, trial: Trial, record: Record) -> None: ...


class Trials:
    def __init__(
        self, runner: Runner, budget: Budget, records: list[Record], on_record: Callable[[Record], None]
    ) -> None:
        self.runner, self.budget, self.records = runner, budget, records
        self.running = 0
        self._on_record = on_record
        self._next_number = max((record.number + 1 for record in records), default=0)

    def start(self, trial: Trial) -> None:
        self.budget.check()
        self.runner.start(self._take_number(), trial)
        self.running += 1

    def collect(self) -> Record | None:
        self.budget.check()
        if record := self.runner.wait(_POLL_SECONDS):
            self.running -= 1
            self._add(record)
        return record

    def run(self, trial: Trial) -> Record:
        self.start(trial)
        while not (record := self.collect()):
            pass
        return record

    def skip(self, trial: Trial, status: str, reason: str) -> None:
        fields = {"number": self._take_number(), "status": status, "launched": False, "reason": reason}
        record = Record.model_validate(fields | trial.record_fields())
        self.runner.skip(trial, record)
        self._add(record)

    def cancel(self) -> None:
        for record in self.runner.cancel() if self.running else []:
            self._add(record)
        self.running = 0

    def _take_number(self) -> int:
        self._next_number += 1
        return self._next_number - 1

    def _add(self, record: Record) -> None:
        self.records.append(record)
        self._on_record(record)
