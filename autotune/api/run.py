"""One run, from a job to its folder."""

import contextlib
import math
import statistics
from pathlib import Path

from autotune.api.desk import Desk
from autotune.api.latest import latest_outcome
from autotune.api.local import local_workers
from autotune.api.prepare import Preparation
from autotune.api.stored_runner import StoredRunner
from autotune.launch.estimator import Estimator
from autotune.launch.pool import Pool
from autotune.report.progress import Progress
from autotune.report.summary import describe_setup
from autotune.search.advice import what_dominates, what_would_fit
from autotune.search.advisor import Advisor
from autotune.search.answer import conclude, find_closest
from autotune.search.budget import Budget, Stopped
from autotune.search.confirm import Confirmation
from autotune.search.effects import alternatives
from autotune.search.loop import Search
from autotune.search.trials import Trials
from autotune.spec.errors import BadInput, MachineLost, RunFailed
from autotune.spec.estimate import Timeline
from autotune.spec.inputs import Inputs
from autotune.spec.outcome import Outcome, RunStatus
from autotune.spec.record import Record
from autotune.spec.script_files import settings_in_scripts
from autotune.spec.script_job import surveyed
from autotune.spec.setup import Setup
from autotune.store.run_folder import RunFolder

_MOST_LOSSES_IN_A_ROW = 5


class Run:
    def __init__(self, inputs: Inputs, progress: Progress, cpu_ranks: int = 1) -> None:
        self._inputs, self._job, self._progress = inputs, inputs.job, progress
        self._given = inputs  # before a survey fills it in
        self._cpu_ranks = cpu_ranks
        self._has_lost = False
        self.folder = RunFolder(inputs.folder())
        self.budget = Budget(self._job.trials, self._job.time)
        self._warm_start = _read_warm_start(self._job.warm_start)
        self._advisor: Advisor | None = None
        self._advice: list[str] = []
        self._timeline: Timeline | None = None
        self._reason: str | None = None

    def execute(self) -> Outcome:
        with self.folder.claimed(self._inputs.identity()), self.budget.catching_signals():
            stored = self._resumed_setup() if self.folder.records() else None
            status: RunStatus | None = None
            is_cut_short = False
            try:
                with self._progress.shown():
                    self._tune_through_faults()
            except Stopped as stop:
                is_cut_short = not self._reason
                self._reason = f"{self._reason}, and then {stop}" if self._reason else str(stop)
                status = "interrupted" if self.budget.signal else None
            except RunFailed as error:
                self._reason, status = str(error), "failed"
            if not self._advisor and stored:  # stopped before it was under way again
                self._advisor = Advisor.idle(self._inputs.space(stored))
            if self._advisor:
                outcome = conclude(self._advisor, self.folder.records(), str(self._reason), status, self._advice)
            else:
                outcome = Outcome(status=status or "failed", reason=str(self._reason))
            if is_cut_short and outcome.status == "nothing_fits":  # the closest candidate never had its turn
                outcome = outcome.model_copy(update={"status": "failed", "closest": None})
            outcome = outcome.model_copy(update={"timeline": self._timeline})
            self._save(outcome)
            return outcome

    def _tune_through_faults(self) -> None:
        """When Ray or a node is lost, it starts again from the records, as a user would."""
        losses, most_finished = 0, 0
        while True:
            records = self.folder.records()
            finished = sum(record.finished for record in records)
            losses, most_finished = losses * (finished == most_finished), finished
            try:
                return self._tune(self._resumed_setup() if records else None, records)
            except MachineLost as loss:
                if (losses := losses + 1) == _MOST_LOSSES_IN_A_ROW:
                    raise
                self._has_lost, self._reason, self._inputs = True, None, self._given
                self._progress.say(f"{loss} Going on.")

    def _resumed_setup(self) -> Setup | None:
        if not (stored := self.folder.stored_setup()):
            return None
        if stored.script:
            now = settings_in_scripts(self._job.command or [])
            if edited := [name for name, digest in stored.script.settings.items() if now.get(name) != digest]:
                raise BadInput(
                    f"out: {self.folder.path} holds a different job ({edited[0]} has changed). Give another --out."
                )
            self._inputs = surveyed(self._given, stored.script, stored.on_cpu)
        return stored.model_copy(update={"factory": self._inputs.factory})

    def _tune(self, stored: Setup | None, records: list[Record]) -> None:
        self.budget.check()
        verb = f"Resuming after {len(records)} trials" if records else "Starting"
        self._progress.say(f"{verb} in {self.folder.path}")
        with (
            contextlib.closing(Pool(self._job.ray_address, self.folder.log("ray.log"))) as pool,
            contextlib.closing(local_workers(self.folder.log("workers.log"))) as workers,
        ):
            preparation = Preparation(pool, workers, self.folder, self._progress, self.budget.check)
            self._inputs, space = preparation.prepare(self._inputs, stored, self._cpu_ranks, self._has_lost)
            estimator = Estimator(workers, self.budget.check)
            self._progress.say(describe_setup(space.setup))
            self._advisor = advisor = Advisor(space, estimator, lambda: pool.free_cores, self._earlier(space.setup))

            def show(record: Record) -> None:
                self._progress.trial(record, space.obeys_pins(record.knobs), self._seconds_left(records, pool.slots))

            self._progress.resume([record for record in records if space.obeys_pins(record.knobs)])
            trials = Trials(StoredRunner(pool, self.folder, self._job.trial_timeout), self.budget, records, show)
            self._reason = Search(advisor, trials).run()
            try:
                while trial := Confirmation(space, records).next_trial():
                    trials.run(trial)
            finally:
                trials.cancel()
            self._explain(advisor, estimator, records)

    def _explain(self, advisor: Advisor, estimator: Estimator, records: list[Record]) -> None:
        """Makes the dry runs that show which knobs matter, or what would fit."""
        space, setup = advisor.space, advisor.space.setup
        if winner := Confirmation(space, records).winner():
            if advisor.scout.found:
                self._timeline = estimator.timeline(setup, winner.found.knobs)
                others = alternatives(space, winner.found.knobs, records)
                advisor.scout.look_at(knobs for name, knobs in others.items() if name != "compile")
        elif (closest := find_closest(space, records)) and (estimate := advisor.scout.look(closest.knobs)):
            self._timeline = estimator.timeline(setup, closest.knobs)
            self._advice = what_dominates(estimate, setup)
            fixed = {"memory": setup.memory_bytes, "host_memory": setup.host_memory_bytes, "gpus": setup.gpus}
            inputs = self._inputs.changed(**fixed, seq_len=setup.seq_len, global_batch=setup.global_batch)
            self._advice += what_would_fit(
                space, Desk(inputs, setup.facts, setup.hardware, estimator).space, estimator, setup.global_batch
            )

    def _earlier(self, setup: Setup) -> list[Record]:
        """The warm start's trials, its winner first. On other hardware only their knobs say anything."""
        earlier = self._warm_start
        if not earlier or not earlier.best or not earlier.setup:
            return []
        trained = [record for record in earlier.trials if record.trained]
        winner = earlier.best.number
        trained.sort(key=lambda record: (record.number != winner, -(record.tokens_per_s or 0)))
        if (earlier.setup.hardware.name, earlier.setup.precision) == (setup.hardware.name, setup.precision):
            return trained
        return [record.model_copy(update={"estimate": None}) for record in trained]

    def _seconds_left(self, records: list[Record], slots: int) -> float | None:
        launched = [r.seconds for r in records if r.launched and r.finished and r.purpose == "search"]
        left = self.budget.seconds_left
        if self.budget.trials and launched and not self._reason:
            left = min(left, (self.budget.trials - len(launched)) * statistics.fmean(launched) / slots)
        return left if math.isfinite(left) else None

    def _save(self, outcome: Outcome) -> None:
        from autotune.report.page.run import save_run_reports

        self.folder.save_outcome(outcome)
        save_run_reports(self.folder.path, outcome)


def _read_warm_start(folder: str | None) -> Outcome | None:
    try:
        return latest_outcome(RunFolder(Path(folder))) if folder else None
    except BadInput as error:
        raise BadInput(f"warm_start: {error}") from None
