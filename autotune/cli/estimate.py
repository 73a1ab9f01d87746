"""`autotune estimate`."""

import typer

from autotune.cli import options


def estimate(
    context: typer.Context,
    job: options.JobFile = None,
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
    set_: options.Set = None,
    lora_rank: options.LoraRank = None,
    lora_targets: options.LoraTargets = None,
    optimizers: options.Optimizers = None,
    generate: options.Generate = None,
    nvme_path: options.NvmePath = None,
    seed: options.Seed = None,
    as_json: options.Json = False,
) -> None:
    """Dry-run one config, without a GPU: does it fit, and what fills the memory?"""
    from autotune.api.estimate import estimate as dry_run
    from autotune.report.predictions import estimate_headline, estimate_sections
    from autotune.report.terminal import print_answer

    answer = dry_run(job, **options.job_options(context))
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        print_answer(estimate_headline(answer), estimate_sections(answer))
