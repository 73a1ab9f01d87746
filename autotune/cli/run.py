"""`autotune run`."""

import time

import typer

from autotune.cli import options
from autotune.cli.own_command import own_command

_DEMO_CPU_RANKS = 2  # the fewest among which ZeRO shards anything


@options.with_job_options
def run(
    context: typer.Context,
    job: options.JobFile = None,
    *,
    job_options: options.JobOptions,
    as_json: options.Json = False,
) -> None:
    """Search with real trials. To tune your own script, end with: -- python train.py ...

    Without a model or a script, tunes a small built-in job.
    """
    started = time.monotonic()  # before the imports, which are slow on a network file system

    from autotune.inputs.job import read_job
    from autotune.report import summary
    from autotune.report.progress import Progress
    from autotune.report.terminal import print_answer
    from autotune.tuning import demo
    from autotune.tuning.reading import read_in_time
    from autotune.tuning.start import start_run

    job_options |= own_command(context)
    is_demo = job is None and "model" not in job_options and "command" not in job_options
    if is_demo:
        job_options = demo.JOB | job_options
    inputs = read_in_time(read_job(job, job_options), started)
    progress = Progress()
    if is_demo:
        progress.say("No model was given, so this tunes a small built-in job. Give --model to tune yours.")
    search = start_run(inputs, progress, cpu_ranks=_DEMO_CPU_RANKS if is_demo else 1, started=started)
    outcome = search.execute()
    if as_json:
        print(outcome.model_dump_json(indent=2))
    else:
        names = ["ds_config.json", "report.html"] if outcome.best else ["report.html"]
        files = summary.Section("Files", [str(search.folder.path / name) for name in names])
        print_answer(summary.headline(outcome), [*summary.sections(outcome, search.folder.path), files])
    if outcome.status == "failed":
        typer.echo(f"Error: no answer: {outcome.reason}", err=True)
    # A run that had finished keeps its status, even if this start of it was interrupted.
    raise typer.Exit(options.EXIT_STATUS["interrupted" if search.budget.signal else outcome.status])
