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
from autotune.spec.errors import BadInput, RunFailed, suggest
from autotune.spec.inputs import Inputs
from autotune.spec.job import read_job
from autotune.spec.prediction import PlanAnswer
from autotune.spec.space import Space
from autotune.store.plan_folder import PlanFolder

_DRY_RUNS, _DRY_RUNS_AFTER_FINDING = 48, 16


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
        from autotune.search.plan import plan_in

        answer = plan_in(_find(desk, wanted), desk.space, desk.estimator, budget, inputs.fixed_global_batch)
        answer = answer.model_copy(update={"find": wanted})
        timeline = desk.estimator.timeline(answer.setup, (answer.closest or answer.shortlist[0]).knobs)
        answer = answer.model_copy(update={"timeline": timeline})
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
