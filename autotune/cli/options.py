"""The options that commands share. Values stay text here: a job is checked in one place, wherever it came from."""

from typing import Annotated, Any

import typer


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


EXIT_STATUS = {"ok": 0, "failed": 1, "nothing_fits": 3, "interrupted": 130}

Text = str | None
JobFile = Annotated[Text, typer.Argument(metavar="[JOB.yaml]", help="A job file. Options win over it.")]
Model = Annotated[Text, _option("ID|DIR", "Hub id, or a folder with a config.json. No weights are needed.")]
SeqLen = Annotated[Text, _option("N", "The longest sequence.")]
GlobalBatch = Annotated[Text, _option("N", "Sequences per optimizer step, over all devices.")]
Gpus = Annotated[Text, _option("N", "Ranks of one trial (default: every GPU). Without GPUs, CPU processes.")]
Gpu = Annotated[Text, _option("NAME", "The card to assume, like A100-80GB (default: this machine's device).")]
Find = Annotated[Text, _option("gpus|seq-len", "Find the fewest GPUs, or the longest sequence, that would fit.")]
DryRuns = Annotated[Text, _option("N", "Stop refining after this many dry runs.")]
PlanOut = Annotated[Text, _option("DIR", "For its report and its first config (default: under runs/).")]
Memory = Annotated[Text, _option("SIZE", "Limit per device, like 40GiB (default: 95% of what is free).")]
HostMemory = Annotated[Text, _option("SIZE", "Limit per node (default: 95% of what is free).")]
Precision = Annotated[Text, _option("bf16|fp16|fp32", "Default: the base config's, else the device's best.")]
Base = Annotated[Text, _option("FILE", "Your DeepSpeed config, and the baseline (default: stock ZeRO-3).")]
Baseline = Annotated[list[str] | None, _option("KNOB=VALUE", "What you run today outside that file. Repeatable.")]
Space = Annotated[Text, _option("NAME|FILE", "What to search: default, quick, zero3, low_memory, or a file.")]
Set = Annotated[list[str] | None, _option("KNOB=VALUE", "Pin a knob. Repeatable.", "--set")]
LoraRank = Annotated[Text, _option("N", "Train LoRA adapters of this rank.")]
LoraTargets = Annotated[Text, _option("A,B", "The modules that get adapters (default: PEFT's for the model).")]
Optimizers = Annotated[Text, _option("A,B", "Also try: adafactor, adam_mini, adamw_8bit, lion, muon.")]
Generate = Annotated[Text, _option("N", "Evaluation generates this many tokens: count that in the peak.")]
NvmePath = Annotated[Text, _option("DIR", "Where NVMe offload may write.")]
Trials = Annotated[Text, _option("N", "Most search trials to launch, the baseline included.")]
Time = Annotated[Text, _option("DURATION", "Deadline for everything, like 30m.")]
TrialTimeout = Annotated[Text, _option("DURATION", "A trial with no progress for this long is hung.")]
Seed = Annotated[Text, _option("N", "Seed of the search, the weights and the batches.")]
Out = Annotated[Text, _option("DIR", "The run folder. The same job on the same folder resumes.")]
WarmStart = Annotated[Text, _option("DIR", "The run folder of a similar job, to start from.")]
RayAddress = Annotated[Text, _option("ADDR", "An existing Ray cluster (default: a private one).")]
Server = Annotated[Text, _option("URL", "Run on a tuning service. Its token is in AUTOTUNE_TOKEN.")]
Until = Annotated[Text, _option("HH:MM", "Deadline for everything, as a time of day.")]
Cron = Annotated[Text, _option("EXPRESSION", 'When to start, like "0 22 * * mon-fri".')]
Timezone = Annotated[Text, _option("ZONE", "Like Europe/Paris (default: this machine's).")]
SweepOut = Annotated[Text, _option("DIR", "The sweep's folder (default: runs/ and the file's name).")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


def job_options(context: typer.Context) -> dict[str, Any]:
    """The options that were given, by their keys in a job file."""
    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    return {name.removesuffix("_"): value for name, value in given.items() if name not in ("job", "as_json")}
