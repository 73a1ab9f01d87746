"""`autotune estimate`."""

import typer

from autotune.cli import options
from autotune.cli.own_command import own_command


@options.with_job_options
def estimate(
    context: typer.Context,
    job: options.JobFile = None,
    *,
    job_options: options.JobOptions,
    as_json: options.Json = False,
) -> None:
    """Dry-run one config, without a GPU: does it fit, and what fills the memory?

    To dry-run your own script, end with: -- python train.py ...
    """
    from autotune.inputs.gpu_list import read_job_and_gpus
    from autotune.report.predictions import estimate_headline, estimate_sections
    from autotune.report.terminal import print_answer
    from autotune.tuning.estimating import estimate_job

    read, _ = read_job_and_gpus(job, job_options | own_command(context), may_compare=False)
    answer = estimate_job(read, say=lambda text: typer.echo(text, err=True))
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        print_answer(estimate_headline(answer), estimate_sections(answer))
