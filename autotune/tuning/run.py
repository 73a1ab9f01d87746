"""One run, from a job to its folder."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from autotune.inputs.command.script_files import edited_files
from autotune.inputs.command.script_job import surveyed
from autotune.inputs.inputs import Inputs
from autotune.knobs.space import Space
from autotune.launch.pool import Pool
from autotune.report.progress import Progress
from autotune.report.summary import describe_setup
from autotune.search.advisor import Advisor
from autotune.search.answer import conclude
from autotune.search.budget import Budget, Stopped
from autotune.search.course import Course
from autotune.search.earlier_answer import no_poorer_than
from autotune.search.trials import Runner, Trials
from autotune.spec.errors import BadInput, MachineLost, RunFailed
from autotune.spec.outcome import Outcome, RunStatus
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.stop import StopCause, StopReason
from autotune.spec.units import counted
from autotune.store.repair import repair
from autotune.store.run_folder import RunFolder
from autotune.tuning.explain import Explanation
from autotune.tuning.local import local_workers, open_estimator
from autotune.tuning.prepare import Preparation
from autotune.tuning.restart import check_trials_are_comparable, excuse_crashes
from autotune.tuning.stored_run import save_space, stored_space
from autotune.tuning.stored_runner import StoredRunner
from autotune.tuning.training_place import TrainingPlace, find_place, stored_place
from autotune.tuning.warm_start import earlier_trials, read_warm_start

_MAX_LOSSES_IN_A_ROW = 5  # of Ray or a node, with no trial finished between them: such a machine will not recover
_LAYOUT_WAS_NOT_READ = (
    "This run began under a release that did not read the config's parallel sizes, so it counts every rank as a "
    "replica, in its global batch and its speeds. Give another --out to tune with them."
)


class Run:
    """Searches, confirms and explains one job in its folder. It resumes whatever that folder holds."""

    def __init__(
        self,
        inputs: Inputs,
        progress: Progress,
        cpu_ranks: int = 1,
        started: float | None = None,
        wrap_runner: Callable[[StoredRunner], Runner] = lambda runner: runner,
    ) -> None:
        """`cpu_ranks` is the number of ranks where the job names none and there is no GPU.

        `started` is the `time.monotonic` at the command's start, from which the job's time counts.
        With `wrap_runner`, a service has a say in when each trial starts.
        """
        self.folder = RunFolder(inputs.folder())
        self.budget = Budget(inputs.job.trials, inputs.job.time, started=started)
        self._job = inputs.job
        self._given = inputs
        self._inputs = inputs  # as a script's survey fills them in
        self._progress = progress
        self._cpu_ranks = cpu_ranks
        self._wrap_runner = wrap_runner
        self._warm_start = read_warm_start(self._job.warm_start)
        self._has_lost_machine = False
        self._stored: Setup | None = None  # of a run that resumes
        self._earlier: Outcome | None = None  # what the start before this one answered
        self._place: TrainingPlace | None = None  # kept through faults, so that a command starts only once
        self._advisor: Advisor | None = None
        self._course: Course | None = None
        self._explanation = Explanation()

    def execute(self) -> Outcome:
        """Runs to the end, or until it is stopped, and saves the answer either way."""
        with self.folder.claimed(self._given.identity()), self.budget.catching_signals():
            for step in repair(self.folder):
                self._progress.say(step)
            self._earlier = self.folder.sound_outcome() if self.folder.has_trials() else None
            outcome = self._explanation.added_to(self._outcome())
            outcome = self._with_earlier_answer(outcome)
            self.folder.save_outcome(outcome)

            from autotune.report.page.run import save_run_reports  # it loads pandas, so the result is saved first

            save_run_reports(self.folder.path, outcome)
            return outcome

    def _with_earlier_answer(self, outcome: Outcome) -> Outcome:
        kept = no_poorer_than(self._earlier, outcome)
        if kept.status != outcome.status:
            self._progress.say(f"This start did not finish: {outcome.reason.rstrip('.')}. The run keeps its answer.")
        return kept

    def _outcome(self) -> Outcome:
        try:
            with self._progress.shown():
                reason = self._tune_without_blaming_the_answer()
        except Stopped as stop:
            return self._conclude_stopped(stop.reason)
        except RunFailed as error:
            stop_reason = self.budget.stop_reason
            if self.budget.signal and stop_reason:  # a scheduler signals the workers too, which then fail
                return self._conclude_stopped(stop_reason)
            return self._conclude(StopReason.of(StopCause.ERROR, str(error)), "failed")
        return self._conclude(reason, None)

    def _tune_without_blaming_the_answer(self) -> StopReason:
        try:
            reason = self._tune_through_faults()
        finally:
            crash = excuse_crashes(self.folder, self._earlier)
        if crash:
            raise RunFailed(f"No trial ran to its end: {crash.reason}")
        return reason

    def _conclude_stopped(self, reason: StopReason) -> Outcome:
        status: RunStatus | None = "interrupted" if self.budget.signal else None
        if self._course and self._course.search_ended:
            return self._conclude(self._course.search_ended.and_then(reason), status)
        outcome = self._conclude(reason, status)
        if outcome.status == "nothing_fits":  # which is not known, for the closest candidate never had its turn
            return outcome.model_copy(update={"status": "failed", "closest": None})
        return outcome

    def _conclude(self, reason: StopReason, status: RunStatus | None) -> Outcome:
        advisor = self._advisor
        if not advisor and self._stored:  # it was stopped before it was under way again
            advisor = Advisor.idle(self._resumed_space(self._stored))
        if not advisor:
            return Outcome(status=status or "failed", **reason.fields())
        return conclude(advisor, self.folder.records(), reason, status, self._explanation.advice, self._earlier)

    def _resumed_space(self, setup: Setup) -> Space:
        space = stored_space(self.folder, setup)
        if not space:
            space = self._inputs.space(setup)
            save_space(self.folder, space)
        return space

    def _tune_through_faults(self) -> StopReason:
        """When Ray or a node is lost, it starts again from the records, as a user would."""
        losses, finished_before = 0, 0
        while True:
            records = self.folder.records()
            finished = len([record for record in records if record.finished])
            if finished > finished_before:
                losses, finished_before = 0, finished
            self._inputs, self._course = self._given, None
            self._stored = self._resumed_setup() if records else None
            try:
                return self._tune(records)
            except MachineLost as loss:
                losses += 1
                if losses == _MAX_LOSSES_IN_A_ROW:
                    raise
                self._has_lost_machine = True
                self._progress.say(f"{loss} Going on.")

    def _resumed_setup(self) -> Setup | None:
        stored = self.folder.stored_setup()
        if not stored:
            return None
        self._inputs = dataclasses.replace(self._given, python=stored.python, capabilities=stored.capabilities)
        if stored.script:
            self._check_unedited(stored.script.settings)
            self._inputs = surveyed(self._inputs, stored.script, stored.on_cpu)
        notes = stored.notes
        if any(size != 1 for size in self._inputs.layout.values()) and not stored.layout:
            notes = [_LAYOUT_WAS_NOT_READ, *notes]
        # The factory is code, and so is not stored.
        return stored.model_copy(update={"factory": self._inputs.factory, "notes": notes})

    def _check_unedited(self, stored_digests: dict[str, str]) -> None:
        edited = edited_files(stored_digests, Path.cwd())
        if edited:
            raise BadInput(
                f"out: {self.folder.path} holds a different job ({edited[0]} has changed). Give another --out."
            )

    def _tune(self, records: list[Record]) -> StopReason:
        self.budget.check()
        verb = f"Resuming after {counted(len(records), 'trial')}" if records else "Starting"
        self._progress.say(f"{verb} in {self.folder.path}")
        place = self._place = self._place or self._find_place()
        with contextlib.ExitStack() as started:
            pool = Pool(self._job.ray_address, self.folder.log("ray.log"), place.python)
            started.callback(pool.close)
            workers = local_workers(self.folder.log("workers.log"), place.python)
            started.callback(workers.close)
            estimator = started.enter_context(open_estimator(workers, False, self.budget.check))
            space = self._prepare(Preparation(pool, estimator, self.folder, self._progress, self.budget.check), place)
            self._progress.say(describe_setup(space.setup))
            if space.setup.dry_runs_on_other_libraries:
                estimator = started.enter_context(open_estimator(workers, True, self.budget.check))
            earlier = earlier_trials(self._warm_start, space.setup)
            advisor = self._advisor = Advisor(
                space, estimator, lambda: pool.free_cores, earlier, self.budget.check, self._job.sampler
            )

            def show(record: Record) -> None:
                seconds_left = course.seconds_left() if record.launched else None
                self._progress.trial(record, space.obeys_pins(record.knobs), seconds_left)

            self._progress.resume([record for record in records if space.obeys_pins(record.knobs)])
            runner = StoredRunner(pool, self.folder, self._job.trial_timeout, self.budget.is_overdue)
            trials = Trials(self._wrap_runner(runner), self.budget, records, show)
            explain = functools.partial(self._explanation.fill, self._inputs, advisor, estimator, records)
            course = self._course = Course(advisor, trials, explain)
            return course.run()

    def _find_place(self) -> TrainingPlace:
        log = self.folder.log("command.log")
        if self._stored:
            return stored_place(self._job, self._stored, log, self._progress.say, self.budget.check)
        return find_place(self._job, log, self._progress.say, self.budget.check)

    def _prepare(self, preparation: Preparation, place: TrainingPlace) -> Space:
        if self._stored:
            return preparation.resume(self._inputs, place.with_secrets(self._stored), self._has_lost_machine)
        self._inputs, space = preparation.begin(self._inputs, place, self._cpu_ranks, self._has_lost_machine)
        check_trials_are_comparable(self.folder, space.setup)
        return space
