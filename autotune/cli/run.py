"""`autotune run`."""

from typing import Any

import typer
from typer.core import TyperCommand

from autotune.cli import options


class RunCommand(TyperCommand):
    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        """Whatever follows `--` is the user's own command."""
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(context, args[:end])
        if end < len(args):
            context.meta["command"] = args[end + 1 :]
        return rest


def run(
    context: typer.Context,
    job: options.JobFile = None,
    model: options.Model = None,
    seq_len: options.SeqLen = None,
    global_batch: options.GlobalBatch = None,
    gpus: options.Gpus = None,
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
    trials: options.Trials = None,
    time: options.Time = None,
    trial_timeout: options.TrialTimeout = None,
    seed: options.Seed = None,
    warm_start: options.WarmStart = None,
    out: options.Out = None,
    ray_address: options.RayAddress = None,
    server: options.Server = None,
    as_json: options.Json = False,
) -> None:
    """Search with real trials. To tune your own script, end with: -- python train.py ...

    Without a model or a script, tunes a small built-in job.
    """
    from autotune.api import demo
    from autotune.api.tune import start_run
    from autotune.report import summary
    from autotune.report.progress import Progress
    from autotune.report.terminal import print_answer
    from autotune.spec.inputs import Inputs
    from autotune.spec.job import read_job

    given, progress = options.job_options(context), Progress()
    if "command" in context.meta:
        given["command"] = context.meta["command"]
    is_demo = job is None and model is None and "command" not in given
    inputs = Inputs.read(read_job(job, demo.JOB | given if is_demo else given))
    if is_demo:
        progress.say("No model was given, so this tunes a small built-in job. Give --model to tune yours.")
    search = start_run(inputs, progress, cpu_ranks=2 if is_demo else 1)
    outcome = search.execute()
    if as_json:
        print(outcome.model_dump_json(indent=2))
    else:
        names = ["ds_config.json"] * bool(outcome.best) + ["report.html"]
        files = summary.Section("Files", [str(search.folder.path / name) for name in names])
        print_answer(summary.headline(outcome), [*summary.sections(outcome), files])
    if outcome.status == "failed":
        typer.echo(f"Error: no answer: {outcome.reason}", err=True)
    raise typer.Exit(options.EXIT_STATUS[outcome.status])
