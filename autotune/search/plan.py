"""A search on dry runs alone, and its answer."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from autotune.knobs.families.compile import COMPILE
from autotune.knobs.space import Space, cannot_run_note
from autotune.predict import fit
from autotune.search.advice import Advice
from autotune.search.budget import Budget, Stopped
from autotune.search.explorer import Explorer
from autotune.search.frontier import Respace
from autotune.search.full_runs import FullRuns, marked_if_rough
from autotune.search.predicted_effects import Alternatives
from autotune.search.room import make_room_in_the_fastest
from autotune.search.screening import Screening
from autotune.search.shortlist import Ranking
from autotune.search.starting_points import roomier
from autotune.search.verdict import notes_on_retries, prediction_of
from autotune.search.wider import advice_on_wide
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.estimate import Estimate
from autotune.spec.notes import Note, NoteKind, note_fields
from autotune.spec.optimizers import change_of_algorithm, optimizer_in
from autotune.spec.plan_progress import PlanProgress
from autotune.spec.prediction import PlanAnswer, Prediction
from autotune.spec.units import counted
from autotune.worker.host import host_cores

_CANNOT_BE_DRY_RUN = "This model cannot be dry-run, so only `run` can tell"
_USUAL_DRY_RUNS = 48
_MIN_WAVE = 4  # of dry runs, so that it has room for one of Optuna's proposals beside the leaders' neighbours
_ROUNDS_OF_EFFECTS = 3  # each can find a better config, which then needs its own
_FIRSTS_TO_TRY = 3  # a full dry run can show that the first config needs more memory, and then the search goes on


def plan_in(
    space: Space,
    respace: Respace,
    screening: Screening,
    budget: Budget,
    global_batch: int | None,
    advises_wide: bool = False,
    progress: Callable[[PlanProgress], None] = lambda _: None,
) -> PlanAnswer:
    """Searches a space on dry runs. `respace` and `global_batch` are for the advice."""
    if not space.can_run:
        raise BadInput(f"Every config to search is invalid: {space.invalid[-1][1]}.")
    plan = _Plan(space, respace, screening, budget, progress)
    steps: list[tuple[str, Callable[[], None]]] = [
        ("screening the space", plan.explore),
        ("changing one knob at a time", plan.improve_the_first),
        ("dry-running the shortlist in full", plan.check_the_shortlist),
        ("dry-running your config", plan.run_the_baseline),
    ]
    if advises_wide:
        steps.append(("looking at --space wide", plan.look_at_wide))
    steps.append(("working out advice", functools.partial(plan.advise, global_batch)))
    with contextlib.suppress(Stopped):  # what was found by then is an answer too
        while steps:
            plan.activity, step = steps[0]
            step()
            del steps[0]
    return plan.answer(unfinished=[activity for activity, _ in steps])


class _Plan:
    """A plan under way. Each of its steps adds to what it knows, and it can answer after any of them."""

    def __init__(
        self,
        space: Space,
        respace: Respace,
        screening: Screening,
        budget: Budget,
        progress: Callable[[PlanProgress], None],
    ) -> None:
        self.activity = ""
        self._space, self._setup, self._budget, self._progress = space, space.setup, budget, progress
        self._screening = dataclasses.replace(screening, on_dry_run=self._report)
        self._load = functools.partial(fit.share_of_limit, setup=space.setup)
        self._respace = respace
        self._explorer = Explorer(space, self._screening.rough, self._load, host_cores, budget.check)
        self._full_runs = FullRuns(self._explorer, self._screening.exact, host_cores)
        self._alternatives = Alternatives(self._explorer)
        self._ranking = Ranking(space)
        self._dry_runs = 0
        self._first: Estimate | None = None  # as it was screened
        self._is_checked = False
        self._baseline: Prediction | None = None
        self._on_wide: list[Note] = []
        self._advice: Advice | None = None

    def explore(self) -> None:
        """Finds what fits under each stage, and refines the leaders for as long as the budget has dry runs."""
        explorer, space = self._explorer, self._space
        explorer.first_pass(extrapolates=not self._setup.on_cpu)
        explorer.look_at(roomier(space, self._ranking.shortlist(self._found())))
        # Where dry runs are dear enough to be screened, they are better spent on one knob at a time.
        is_screened = any(estimate.is_rough for estimate in self._found())
        if self._budget.trials or not is_screened:
            self._refine(self._budget.trials or _USUAL_DRY_RUNS)
        if space.identity(space.nearest(space.baseline)) == space.identity(space.baseline):
            explorer.look(space.baseline)  # it is in the space, and may be the best

    def improve_the_first(self) -> None:
        """Dry-runs the best config with each knob changed. If one of those is clearly better, it gets the same."""
        make_room_in_the_fastest(self._explorer, self._full_runs.corrected_findings())
        self._choose_the_first()
        for _ in range(_ROUNDS_OF_EFFECTS):
            if not self._first:
                return
            self._alternatives.look_at(self._first)
            if not self._choose_the_first():
                return

    def check_the_shortlist(self) -> None:
        """Dry-runs the whole model for the shortlist, or else for the config that comes closest."""
        full_runs = self._full_runs
        for _ in range(_FIRSTS_TO_TRY):
            full_runs.run([self._first, full_runs.near_miss(self._first)])
            if not self._choose_the_first():
                break
            self.improve_the_first()
        full_runs.check_the_shortlist(self._first, self._budget.trials)
        if not self._shortlist():
            full_runs.run([min(self._found(), key=self._load, default=None)])
        self._is_checked = True
        if shortlist := self._shortlist():  # by exact times another config may lead, whose effects are yet to be seen
            self._alternatives.look_at(shortlist[0])

    def run_the_baseline(self) -> None:
        """Dry-runs the baseline apart from the explorer, because one outside the space must not reach the shortlist."""
        if self._space.why_not(self._space.baseline):
            return
        found = self._screening.exact(self._setup, self._space.baseline)
        self._baseline = prediction_of(found, self._setup) if isinstance(found, Estimate) else None

    def look_at_wide(self) -> None:
        """Finds out what the space `wide` would bring."""
        self._on_wide = advice_on_wide(self._space, self._found(), self._screening.rough)

    def advise(self, global_batch: int | None) -> None:
        """Finds the changes that would give the first config room, or else those with which something would fit."""
        if shortlist := self._shortlist():
            self._advice = self._advice_for(shortlist[0])
            self._advice.for_a_first_config()
        elif self._found() and not self._full_runs.failures:
            self._advice = self._advice_for(self._closest())
            self._advice.where_nothing_fits(global_batch)

    def answer(self, unfinished: list[str]) -> PlanAnswer:
        """Gives what is known. `unfinished` names the steps that were cut short."""
        setup = self._setup
        only_screened = [] if self._is_checked else self._full_runs.waiting(self._first)
        entries = self._shortlist(only_screened)
        if not entries and not self._is_checked:
            self._budget.check()
        _check_something_was_found(self._explorer)
        shortlist = [prediction_of(marked_if_rough(estimate), setup) for estimate in entries]
        closest = None if shortlist else self._closest()
        advice = self._advice or self._advice_for(closest or entries[0])
        notes = _notes(self._space, shortlist, failures=len(self._explorer.failed) + len(self._full_runs.failures))
        notes += self._on_wide + _notes_on_stopping(self._budget, unfinished)
        return PlanAnswer(
            status="ok" if shortlist else "nothing_fits",
            gpus=setup.dims.ranks,
            seq_len=setup.seq_len,
            shortlist=shortlist,
            closest=prediction_of(closest, setup) if closest else None,
            baseline=self._baseline,
            predicted_speed_up=_speed_up(shortlist, self._baseline),
            effects=self._alternatives.effects(entries[0]) if entries else [],
            dry_runs=len(self._explorer.found) + self._full_runs.count,
            setup=setup,
            advice=advice.lines(),
            remedies=advice.remedies(),
            **note_fields(notes),
        )

    def _found(self) -> list[Estimate]:
        return list(self._explorer.found.values())

    def _advice_for(self, estimate: Estimate) -> Advice:
        return Advice(self._space, self._respace, self._screening, estimate)

    def _refine(self, dry_runs: int) -> None:
        explorer = self._explorer
        compiles = self._space.values[COMPILE.name][0]  # a dry run cannot see what compile gains
        while self._ranking.fitting(self._found()):
            count = min(max(_MIN_WAVE, host_cores()), dry_runs - len(explorer.found) - len(explorer.failed))
            if count <= 0 or not explorer.refine(_speeds, count, lambda knobs: knobs[COMPILE.name] == compiles):
                return

    def _choose_the_first(self) -> bool:
        """Takes the leader by all that is known now, and tells whether that is another config than before."""
        before, full_runs = self._first, self._full_runs
        shortlist = self._ranking.led_by(before and full_runs.corrected(before), full_runs.corrected_findings())
        self._first = shortlist[0] if shortlist else None
        return (before and before.knobs) != (self._first and self._first.knobs)

    def _shortlist(self, only_screened: Sequence[Estimate] = ()) -> list[Estimate]:
        """Gives the best exact estimates, among any that were only screened."""
        first = self._first and self._full_runs.exact_of(self._first)
        return self._ranking.led_by(first, [*self._full_runs.exact_estimates(), *only_screened])

    def _closest(self) -> Estimate:
        """Gives the config that misses by the least. One that seemed to fit, and could not be run, is no miss."""
        if self._full_runs.failures and self._ranking.fitting(self._found()):
            raise RunFailed(f"{_CANNOT_BE_DRY_RUN}: {self._full_runs.failures[0]}")
        return marked_if_rough(min(self._full_runs.exact_estimates() or self._found(), key=self._load))

    def _report(self) -> None:
        self._dry_runs += 1
        best = min(self._ranking.fitting(self._found()), key=self._ranking.rank, default=None)
        self._progress(PlanProgress(self.activity, self._dry_runs, best))


def _speeds(estimates: list[Estimate]) -> list[float]:
    return [1 / estimate.step_seconds for estimate in estimates]


def _check_something_was_found(explorer: Explorer) -> None:
    if explorer.found:
        return
    if explorer.failed:
        _, reason = next(iter(explorer.failed.values()))
        raise RunFailed(f"{_CANNOT_BE_DRY_RUN}: {reason}")
    _, reason = next(iter(explorer.invalid.values()))
    raise BadInput(f"Every config that was looked at is invalid: {reason}.")


def _speed_up(shortlist: list[Prediction], baseline: Prediction | None) -> float | None:
    if not shortlist or not baseline or baseline.fits is False:
        return None
    return baseline.step_seconds / shortlist[0].step_seconds


def _notes_on_stopping(budget: Budget, unfinished: list[str]) -> list[Note]:
    reason = budget.stop_reason
    if not reason or not unfinished:
        return []
    text = f"This plan was cut short, because {reason.text}. It did not finish: {'; '.join(unfinished)}."
    return [Note(NoteKind.NO_EVIDENCE, f"{text} A full one may find more.")]


def _notes(space: Space, shortlist: list[Prediction], failures: int) -> list[Note]:
    notes = space.setup.assumptions + space.notes
    reason = space.why_not(space.baseline)
    if reason:
        others = [note for note in notes if note != cannot_run_note(reason)]
        notes = [Note(NoteKind.INVALID_BASELINE, f"Your config is invalid: {reason}."), *others]
    if shortlist:
        change = change_of_algorithm(optimizer_in(shortlist[0].knobs), optimizer_in(space.baseline))
        if change:
            notes.insert(0, change)
        notes += notes_on_retries(shortlist[0], "The first config")
    notes += space.missing_package_notes()
    if failures:
        text = f"The plan leaves out {counted(failures, 'config')} that could not be dry-run."
        notes.append(Note(NoteKind.NO_EVIDENCE, text))
    return notes
