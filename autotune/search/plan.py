"""A search on dry runs alone, and its shortlist."""

import contextlib
from collections.abc import Callable

from autotune.search.advice import what_dominates, what_would_fit
from autotune.search.budget import Budget, Stopped
from autotune.search.predicted_effects import one_knob_away, predicted_effects
from autotune.search.scout import Estimating, Scout
from autotune.spec import fit
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.estimate import Estimate
from autotune.spec.host import host_cores
from autotune.spec.optimizers import algorithm_of, change_of_algorithm
from autotune.spec.prediction import PlanAnswer, Prediction
from autotune.spec.rules import why_not_together
from autotune.spec.space import Space

_SHORTLIST = 5
_SAME_SPEED = 0.01
_ROUNDS_OF_EFFECTS = 2  # the first can find a better config, which then needs its own


def plan_in(
    space: Space, space_with: Callable[..., Space], estimating: Estimating, budget: Budget, global_batch: int | None
) -> PlanAnswer:
    """`space_with` and `global_batch` are as `what_would_fit` takes them."""
    if not space.can_run:
        raise BadInput(f"Every config in this space is invalid: {space.invalid[-1][1]}.")
    setup, cores, today = space.setup, host_cores(), space.baseline.get("optimizer")
    scout = Scout(space, estimating, lambda estimate: fit.share_of_limit(estimate, setup), lambda: cores)
    # A dry run cannot see what compile gains, so it is left to a real run.
    compiles = space.values["compile"][0]

    def fitting() -> list[Estimate]:
        return [estimate for estimate in scout.found.values() if fit.share_of_limit(estimate, setup) <= 1]

    def best() -> list[Estimate]:
        return _shortlist(fitting(), algorithm_of(today))

    with contextlib.suppress(Stopped):
        scout.first_pass()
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
    baseline = _baseline(estimating, space)
    closest = None if shortlist else min(scout.found.values(), key=lambda estimate: fit.share_of_limit(estimate, setup))
    advice = what_dominates(closest, setup) if closest else []
    with contextlib.suppress(Stopped):
        advice += what_would_fit(space, space_with, estimating, global_batch) if closest else []
    notes = [f"{len(scout.failed)} candidates could not be dry-run, and are left out."] * bool(scout.failed)
    change = change_of_algorithm(shortlist[0].knobs.get("optimizer"), today) if shortlist else None
    return PlanAnswer(
        status="ok" if shortlist else "nothing_fits",
        gpus=setup.gpus,
        seq_len=setup.seq_len,
        shortlist=shortlist,
        closest=Prediction.of(closest, setup) if closest else None,
        baseline=baseline,
        predicted_speed_up=_speed_up(shortlist, baseline),
        effects=predicted_effects(scout, shortlist[0]) if shortlist else [],
        dry_runs=len(scout.found),
        setup=setup,
        advice=advice,
        notes=([change] if change else []) + _notes_on(space) + notes,
    )


def _baseline(estimating: Estimating, space: Space) -> Prediction | None:
    """Apart from the scout, because a baseline outside the space must not reach the shortlist."""
    if why_not_together(space.baseline, space.setup):
        return None
    try:
        found = estimating(space.setup, space.baseline)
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
