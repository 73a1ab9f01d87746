"""`autotune plan`."""

import time
from typing import Annotated

import typer

from autotune.cli import options
from autotune.cli.own_command import own_command

Find = Annotated[
    str | None,
    typer.Option(metavar="gpus|seq-len", help="Find the fewest GPUs, or the longest sequence, that would fit."),
]


@options.with_job_options
def plan(
    context: typer.Context,
    job: options.JobFile = None,
    *,
    find: Find = None,
    job_options: options.JobOptions,
    as_json: options.Json = False,
) -> None:
    """Search with dry runs alone, for hardware that you have yet to rent.

    To dry-run your own script, end with: -- python train.py ...
    """
    started = time.monotonic()  # before the imports, which are slow on a network file system

    from autotune.report.plan_progress import PlanProgressLine
    from autotune.report.predictions import plan_headline, plan_sections
    from autotune.report.summary import Section
    from autotune.report.terminal import print_answer
    from autotune.tuning.start_plan import start_plan

    planning = start_plan(job, job_options | own_command(context), find, PlanProgressLine(), started)
    answer = planning.execute()
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        own_plans = [str(planning.folder.path / row.folder) for row in answer.comparison if row.folder]
        files = Section("Files", [str(answer.report), *own_plans])
        print_answer(plan_headline(answer), [*plan_sections(answer, planning.folder.path), files])
    if planning.budget.signal:
        raise typer.Exit(options.EXIT_STATUS["interrupted"])
    is_undecided = answer.status == "nothing_fits" and answer.has_gaps
    raise typer.Exit(options.EXIT_STATUS["failed" if is_undecided else answer.status])
