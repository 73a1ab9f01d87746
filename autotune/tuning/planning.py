"""One plan, from a job to its folder."""

import contextlib
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from autotune.inputs.inputs import Inputs
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.space import Space
from autotune.report.page.plan import plan_page
from autotune.report.page.render import render_page
from autotune.search.budget import Budget, Stopped
from autotune.spec.errors import BadInput, RunFailed, suggest
from autotune.spec.prediction import PlanAnswer
from autotune.store.plan_folder import PlanFolder
from autotune.tuning.planner import Planner, open_planner

# The search is imported where it is used, because it loads Optuna, which bad input should not wait for.

Find = Literal["gpus", "seq_len"]

_DRY_RUNS = 48  # two or three minutes for a 7B model on two cores
_DRY_RUNS_AFTER_FINDING = 16  # at the edge of what fits, few configs are left to choose from


def parse_find(find: str | None) -> Find | None:
    """Reads what `--find` asks for."""
    if find is None:
        return None
    if find == "gpus":
        return "gpus"
    if find in ("seq_len", "seq-len"):
        return "seq_len"
    raise BadInput(f"find: '{find}' cannot be found. {suggest(find, ['gpus', 'seq-len'])}")


def plan_job(inputs: Inputs, find: Find | None) -> PlanAnswer:
    """Searches on dry runs alone, and saves the answer with its report."""
    folder = PlanFolder(inputs.folder() if inputs.job.out else Path(f"{inputs.folder()}-plan"))
    folder.create()
    usual_dry_runs = _DRY_RUNS_AFTER_FINDING if find else _DRY_RUNS
    budget = Budget(inputs.job.trials or usual_dry_runs, inputs.job.time)
    answer = None
    # Dry runs go on in threads, which a KeyboardInterrupt would not reach.
    with open_planner(inputs, budget.check) as planner, budget.catching_signals(), contextlib.suppress(Stopped):
        from autotune.search.plan import plan_in

        space = _space_to_plan_in(planner, find)
        answer = plan_in(space, planner.space, planner.estimator, budget, inputs.fixed_global_batch)
        answer = answer.model_copy(update={"find": find})
        # If the time runs out in this last dry run, the answer stands without its timeline.
        first = answer.closest or answer.shortlist[0]
        answer = answer.model_copy(update={"timeline": planner.estimator.timeline(answer.setup, first.knobs)})
    if budget.signal:
        signal.raise_signal(budget.signal)
    if not answer:
        raise RunFailed("The time was up before the plan had an answer. Give more --time.")
    page = folder.save_page(render_page(plan_page(answer)))
    answer = answer.model_copy(update={"report": str(page)})
    folder.save(answer)
    return answer


def _space_to_plan_in(planner: Planner, find: Find | None) -> Space:
    """Gives the job's space, at the number of GPUs or the length that was asked for if one is found."""
    from autotune.search import frontier

    space = planner.space()
    if not find:
        return space
    if not space.setup.memory_bytes:
        raise BadInput("find: needs a limit to fit in. Give --gpu or --memory.")

    def fits(value: int) -> bool:
        return frontier.fits_with(planner.space, planner.estimator, **{find: value})

    if find == "gpus":
        found = _fewest_gpus(planner, space.setup.card.per_node, fits)
    else:
        max_length = planner.facts.max_positions if planner.facts.positions_are_learned else None
        found = frontier.longest_sequence(max_length or frontier.LONGEST_SEQUENCE, fits)
    return planner.space(**{find: found}) if found else space


def _fewest_gpus(planner: Planner, per_node: int, fits: Callable[[int], bool]) -> int | None:
    from autotune.search import frontier

    # More ranks can rule out stages, as for Adam-mini, so "more fits better" holds only among counts that agree.
    counts_by_stages: dict[tuple[object, ...], list[int]] = {}
    for count in frontier.gpu_counts(planner.space, planner.inputs.fixed_global_batch, per_node):
        space = planner.space(gpus=count)
        if space.can_run:
            counts_by_stages.setdefault(tuple(space.values[ZERO_STAGE.name]), []).append(count)
    fewest = [frontier.fewest_gpus(counts, fits) for counts in counts_by_stages.values()]
    return min((count for count in fewest if count), default=None)
