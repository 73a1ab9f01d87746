"""`autotune.plan`."""

import contextlib
import os
import signal
from pathlib import Path
from typing import Any, Literal

from autotune.api.desk import Desk, open_desk
from autotune.report.page.plan import plan_page
from autotune.report.page.render import render_page
from autotune.search.budget import Budget, Stopped
from autotune.spec import fit
from autotune.spec.errors import BadInput, RunFailed, suggest
from autotune.spec.estimate import Estimate
from autotune.spec.host import host_cores
from autotune.spec.inputs import Inputs
from autotune.spec.job import read_job
from autotune.spec.optimizers import algorithm_of, change_of_algorithm
from autotune.spec.prediction import PlanAnswer, Prediction
from autotune.spec.rules import why_not_together
from autotune.spec.space import Space
from autotune.store.plan_folder import PlanFolder

_DRY_RUNS, _DRY_RUNS_AFTER_FINDING = 48, 16
_SHORTLIST = 5
_SAME_SPEED = 0.01
_ROUNDS_OF_EFFECTS = 2  # the first can find a better config, which then needs its own


def plan(job: str | os.PathLike[str] | None = None, /, *, find: str | None = None, **options: Any) -> PlanAnswer:
    """Searches on dry runs alone, for hardware that need not be at hand. Nothing is measured.

    `find` may be "gpus" for the fewest devices that would fit, or "seq_len" for the longest sequence.
    """
    wanted = _parse_find(find)
    inputs = Inputs.read(read_job(job, options))
    folder = PlanFolder(inputs.folder() if inputs.job.out else Path(f"{inputs.folder()}-plan"))
    folder.create()
    budget = Budget(inputs.job.trials or (_DRY_RUNS_AFTER_FINDING if wanted else _DRY_RUNS), inputs.job.time)
    answer = None
    # Dry runs go on in threads, which a KeyboardInterrupt would not reach.
    with open_desk(inputs, budget.check) as desk, budget.catching_signals(), contextlib.suppress(Stopped):
        answer = _search(desk, _find(desk, wanted), wanted, budget)
    if budget.signal:
        signal.raise_signal(budget.signal)
    if not answer:
        raise RunFailed("The time was up before the plan had an answer. Give more --time.")
    answer = answer.model_copy(update={"report": str(folder.save_page(render_page(plan_page(answer))))})
    folder.save(answer)
    return answer


def _parse_find(find: str | None) -> Literal["gpus", "seq_len"] | None:
    if find is None:
        return None
    if find.replace("-", "_") not in ("gpus", "seq_len"):
        raise BadInput(f"find: '{find}' cannot be found. {suggest(find, ['gpus', 'seq-len'])}")
    return "gpus" if find == "gpus" else "seq_len"


def _find(desk: Desk, wanted: str | None) -> Space:
    """The job's space, at the number of GPUs or the length that was asked for if there is one."""
    from autotune.search import frontier

    space = desk.space()
    if not wanted:
        return space
    if not space.setup.memory_bytes:
        raise BadInput("find: needs a limit to fit in. Give --gpu or --memory.")

    def fits(value: int) -> bool:
        return frontier.fits_with(desk.space, desk.estimator, **{wanted: value})

    if wanted == "gpus":
        # More ranks can rule out stages, as for Adam-mini, so "more fits better" holds only among counts that agree.
        alike: dict[tuple[object, ...], list[int]] = {}
        for count in frontier.gpu_counts(desk.space, desk.inputs.fixed_global_batch, space.setup.card.per_node):
            if (counted := desk.space(gpus=count)).can_run:
                alike.setdefault(tuple(counted.values["zero_stage"]), []).append(count)
        found = min(filter(None, (frontier.fewest_gpus(counts, fits) for counts in alike.values())), default=None)
    else:
        most = desk.facts.max_positions if desk.facts.positions_are_learned else None
        found = frontier.longest_sequence(most or frontier.LONGEST_SEQUENCE, fits)
    return desk.space(**{wanted: found}) if found else space


def _search(desk: Desk, space: Space, wanted: Literal["gpus", "seq_len"] | None, budget: Budget) -> PlanAnswer:
    from autotune.search.advice import what_dominates, what_would_fit
    from autotune.search.predicted_effects import one_knob_away, predicted_effects
    from autotune.search.scout import Scout

    if not space.can_run:
        raise BadInput(f"Every config in this space is invalid: {space.invalid[-1][1]}.")
    setup, cores, today = space.setup, host_cores(), space.baseline.get("optimizer")
    scout = Scout(space, desk.estimator, lambda estimate: fit.load(estimate, setup), lambda: cores)
    # A dry run cannot see what compile gains, so it is left to a real run.
    compiles = space.values["compile"][0]

    def fitting() -> list[Estimate]:
        return [estimate for estimate in scout.found.values() if fit.load(estimate, setup) <= 1]

    def best() -> list[Estimate]:
        return _shortlist(fitting(), algorithm_of(today))

    with contextlib.suppress(Stopped):
        scout.survey()
        while fitting() and (left := (budget.trials or 0) - len(scout.found) - len(scout.failed)) > 0:
            count = min(left, max(4, cores))
            if not scout.refine(_speeds, count, lambda knobs: knobs["compile"] == compiles):
                break
        if space.identity(space.nearest(space.baseline)) == space.identity(space.baseline):
            scout.look(space.baseline)  # it may be the best
        for _ in range(_ROUNDS_OF_EFFECTS if fitting() else 0):
            scout.look_at(one_knob_away(scout, best()[0]).values())
    if not fitting():
        budget.check()
    if not scout.found and not scout.failed:
        raise BadInput(f"Every config that was looked at is invalid: {next(iter(scout.invalid.values()))[1]}.")
    if not scout.found:
        raise RunFailed(f"This model cannot be dry-run, so only `run` can tell: {next(iter(scout.failed.values()))[1]}")
    shortlist = [Prediction.of(estimate, setup) for estimate in best()]
    baseline = _baseline(desk, space)
    closest = None if shortlist else min(scout.found.values(), key=lambda estimate: fit.load(estimate, setup))
    advice = what_dominates(closest, setup) if closest else []
    with contextlib.suppress(Stopped):
        advice += what_would_fit(space, desk.space, desk.estimator, desk.inputs.fixed_global_batch) if closest else []
    timeline = None
    with contextlib.suppress(Stopped):
        timeline = desk.estimator.timeline(setup, (closest or shortlist[0]).knobs)
    notes = [f"{len(scout.failed)} candidates could not be dry-run, and are left out."] * bool(scout.failed)
    change = change_of_algorithm(shortlist[0].knobs.get("optimizer"), today) if shortlist else None
    return PlanAnswer(
        status="ok" if shortlist else "nothing_fits",
        find=wanted,
        gpus=setup.gpus,
        seq_len=setup.seq_len,
        shortlist=shortlist,
        closest=Prediction.of(closest, setup) if closest else None,
        baseline=baseline,
        predicted_speed_up=_speed_up(shortlist, baseline),
        effects=predicted_effects(scout, shortlist[0]) if shortlist else [],
        timeline=timeline,
        dry_runs=len(scout.found),
        setup=setup,
        advice=advice,
        notes=([change] if change else []) + _notes_on(space) + notes,
    )


def _baseline(desk: Desk, space: Space) -> Prediction | None:
    """Apart from the scout, because a baseline outside the space must not reach the shortlist."""
    if why_not_together(space.baseline, space.setup):
        return None
    try:
        found = desk.estimator(space.setup, space.baseline)
    except Stopped:
        return None
    return None if isinstance(found, str) else Prediction.of(found, space.setup)


def _speed_up(shortlist: list[Prediction], baseline: Prediction | None) -> float | None:
    if not shortlist or not baseline or baseline.fits is False:
        return None
    return baseline.step_seconds / shortlist[0].step_seconds


def _notes_on(space: Space) -> list[str]:
    notes = space.setup.notes + space.notes
    if reason := why_not_together(space.baseline, space.setup):
        notes = [f"Your config is invalid: {reason}.", *(note for note in notes if reason not in note)]
    return notes + ([f"To train with it: {missing}."] if (missing := space.why_not_installed()) else [])


def _speeds(estimates: list[Estimate]) -> list[float]:
    return [1 / estimate.step_seconds for estimate in estimates]


def _shortlist(fitting: list[Estimate], own_algorithm: str) -> list[Estimate]:
    """The best of each way to train, so that the list is not five sizes of one bucket."""

    def is_own(estimate: Estimate) -> bool:
        return algorithm_of(estimate.knobs.get("optimizer")) == own_algorithm

    ways: dict[tuple[object, ...], list[Estimate]] = {}
    for estimate in fitting:
        names = ("zero_stage", "micro_batch", "checkpointing", "offload_optimizer", "offload_param")
        ways.setdefault(tuple(estimate.knobs.get(name) for name in names), []).append(estimate)
    best = []
    for estimates in ways.values():
        fastest = min(estimate.step_seconds for estimate in estimates)
        tied = [estimate for estimate in estimates if estimate.step_seconds <= fastest * (1 + _SAME_SPEED)]
        best.append(min(tied, key=lambda estimate: (not is_own(estimate), estimate.peak_bytes)))
    shortlist = sorted(best, key=lambda estimate: estimate.step_seconds)[:_SHORTLIST]
    if any(map(is_own, shortlist)) or not (own := list(filter(is_own, fitting))):
        return shortlist
    # Whoever would rather keep their algorithm gets an answer too.
    kept = [*shortlist[: _SHORTLIST - 1], min(own, key=lambda estimate: estimate.step_seconds)]
    return sorted(kept, key=lambda estimate: estimate.step_seconds)
