"""`autotune plan`."""

import typer

from autotune.cli import options


def plan(
    context: typer.Context,
    job: options.JobFile = None,
    find: options.Find = None,
    model: options.Model = None,
    seq_len: options.SeqLen = None,
    global_batch: options.GlobalBatch = None,
    gpus: options.Gpus = None,
    gpu: options.Gpu = None,
    memory: options.Memory = None,
    host_memory: options.HostMemory = None,
    precision: options.Precision = None,
    base: options.Base = None,
    baseline: options.Baseline = None,
    space: options.Space = None,
    set_: options.Set = None,
    lora_rank: options.LoraRank = None,
    lora_targets: options.LoraTargets = None,
    optimizers: options.Optimizers = None,
    generate: options.Generate = None,
    nvme_path: options.NvmePath = None,
    trials: options.DryRuns = None,
    time: options.Time = None,
    seed: options.Seed = None,
    out: options.PlanOut = None,
    as_json: options.Json = False,
) -> None:
    """Search with dry runs alone, for hardware that you have yet to rent."""
    from autotune.api.plan import plan as search
    from autotune.report.predictions import plan_headline, plan_sections
    from autotune.report.summary import Section
    from autotune.report.terminal import print_answer

    typer.echo("Searching on dry runs. A 7B model takes two or three minutes on two cores.", err=True)
    answer = search(job, **options.job_options(context))
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        print_answer(plan_headline(answer), [*plan_sections(answer), Section("Files", [str(answer.report)])])
    raise typer.Exit(0 if answer.shortlist else 3)
