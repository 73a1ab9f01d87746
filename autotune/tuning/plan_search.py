"""One GPU's plan, from a planner to an answer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.space import Space
from autotune.report.plan_progress import PlanProgressLine
from autotune.search.budget import Budget, Stopped
from autotune.spec.errors import BadInput, RunFailed, plain_word, suggest
from autotune.spec.limits import MAX_SEQ_LEN
from autotune.spec.prediction import PlanAnswer
from autotune.tuning.planner import Planner

# The search is imported where it is used, because it loads Optuna, which bad input should not wait for.
if TYPE_CHECKING:
    from autotune.search.screening import Screening

Find = Literal["gpus", "seq_len"]

_DRY_RUNS_AFTER_FINDING = 16  # at the edge of what fits, few configs are left to choose from


def parse_find(find: str | None) -> Find | None:
    """Reads what `--find` asks for."""
    if find is None:
        return None
    if plain_word(find) == "gpus":
        return "gpus"
    if plain_word(find) == "seq_len":
        return "seq_len"
    raise BadInput(f"find: '{find}' cannot be found. {suggest(find, ['gpus', 'seq-len'])}")


def usual_dry_runs(find: Find | None) -> int | None:
    """Gives the dry runs after which a plan stops refining, if the job sets none. None leaves that to the search."""
    return _DRY_RUNS_AFTER_FINDING if find else None


@contextlib.contextmanager
def until_stopped(budget: Budget) -> Iterator[None]:
    """Leaves its block without an error when the time is up, or a signal has come."""
    try:
        yield
    except Stopped:
        pass
    except RunFailed:
        if not budget.signal:  # a scheduler signals the workers too, which then fail
            raise


def search_plan(planner: Planner, find: Find | None, budget: Budget, progress: PlanProgressLine) -> PlanAnswer | None:
    """Searches on dry runs. It gives None if it is stopped before it has an answer."""
    from autotune.search.plan import plan_in

    inputs, answer = planner.inputs, None
    with until_stopped(budget):
        space = _space_to_plan_in(planner, find, progress)
        progress.search(space.setup)
        answer = plan_in(
            space,
            planner.space,
            _screening(planner),
            budget,
            inputs.fixed_global_batch,
            inputs.has_default_space,
            progress=progress.report,
        )
        # If it was stopped before that config's full dry run, the answer stands without its timeline.
        first = answer.closest or answer.shortlist[0]
        answer = answer.model_copy(update={"timeline": planner.estimator.timeline(answer.setup, first.knobs)})
    if not answer:
        return None
    return answer.model_copy(update={"find": find, "is_cut_short": budget.stop_reason is not None})


def _screening(planner: Planner) -> "Screening":
    from autotune.search.screening import Screening

    return Screening(planner.estimator, planner.estimator.screen)


def _space_to_plan_in(planner: Planner, find: Find | None, progress: PlanProgressLine) -> Space:
    """Gives the job's space, at the number of GPUs or the length that was asked for if one is found."""
    from autotune.search import frontier

    space = _space_on_enough_gpus(planner) if find == "gpus" else planner.space()
    if not find:
        return space
    if not space.setup.memory_bytes:
        raise BadInput("find: needs a limit to fit in. Give --gpu or --memory.")
    script = space.setup.script
    if find == "seq_len" and script and not (script.stretches_batches or script.dry_route == "replay"):
        raise BadInput("find: this script's batches cannot be given another length. Give --model in its place.")
    goal = "the fewest GPUs" if find == "gpus" else "the longest sequence"

    def fits(value: int) -> bool:
        progress.doing(f"finding {goal}, trying {value:,}")
        return frontier.fits_with(planner.space, _screening(planner).for_a_verdict, **{find: value})

    if find == "gpus":
        found = _fewest_gpus(planner, space.setup.card.per_node, fits)
    else:
        max_length = planner.facts.max_positions if planner.facts.positions_are_learned else None
        job = planner.inputs.job
        images = planner.facts.images if job.images or job.image_size else None  # the default image shrinks to fit
        found = frontier.longest_sequence(max_length or MAX_SEQ_LEN, fits, images)
    return planner.space(**{find: found}) if found else space


def _space_on_enough_gpus(planner: Planner) -> Space:
    """Gives the job's space, on more GPUs than it names if its parallel sizes need them."""
    from autotune.search import frontier

    spaces = (frontier.changed_space(planner.space, gpus=count) for count in range(1, frontier.MAX_GPUS + 1))
    return frontier.changed_space(planner.space) or next(filter(None, spaces), None) or planner.space()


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
