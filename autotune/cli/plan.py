"""`autotune plan`."""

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
    from autotune.api.plan import plan as search
    from autotune.report.predictions import plan_headline, plan_sections
    from autotune.report.summary import Section
    from autotune.report.terminal import print_answer

    typer.echo("Searching on dry runs. A 7B model takes two or three minutes on two cores.", err=True)
    answer = search(job, find=find, **job_options)
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        print_answer(plan_headline(answer), [*plan_sections(answer), Section("Files", [str(answer.report)])])
    raise typer.Exit(options.EXIT_STATUS["ok" if answer.shortlist else "nothing_fits"])
