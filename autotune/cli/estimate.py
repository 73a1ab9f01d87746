"""`autotune estimate`."""

from autotune.cli import options


@options.with_job_options
def estimate(job: options.JobFile = None, *, job_options: options.JobOptions, as_json: options.Json = False) -> None:
    """Dry-run one config, without a GPU: does it fit, and what fills the memory?"""
    from autotune.api.estimate import estimate as dry_run
    from autotune.report.predictions import estimate_headline, estimate_sections
    from autotune.report.terminal import print_answer

    answer = dry_run(job, **job_options)
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        print_answer(estimate_headline(answer), estimate_sections(answer))
