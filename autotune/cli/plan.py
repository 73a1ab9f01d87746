"""`autotune plan`."""

import time
from typing import Annotated

import typer

from autotune.cli import options

Find = Annotated[
    str | None,
    typer.Option(metavar="gpus|seq-len", help="Find the fewest GPUs, or the longest sequence, that would fit."),
]


@options.with_job_options
def plan(
    job: options.JobFile = None, *, find: Find = None, job_options: options.JobOptions, as_json: options.Json = False
) -> None:
    """Search with dry runs alone, for hardware that you have yet to rent."""
    started = time.monotonic()  # before the imports, which are slow on a network file system

    from autotune.inputs.job import read_job
    from autotune.report.predictions import plan_headline, plan_sections
    from autotune.report.summary import Section
    from autotune.report.terminal import print_answer
    from autotune.tuning.planning import Planning, parse_find
    from autotune.tuning.reading import read_in_time

    typer.echo("Searching on dry runs. A 7B model takes two or three minutes on two cores.", err=True)
    wanted = parse_find(find)
    planning = Planning(read_in_time(read_job(job, job_options), started), wanted, started)
    answer = planning.execute()
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        print_answer(plan_headline(answer), [*plan_sections(answer), Section("Files", [str(answer.report)])])
    raise typer.Exit(options.EXIT_STATUS["interrupted" if planning.budget.signal else answer.status])
