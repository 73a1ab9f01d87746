"""What the user wants tuned: a job file, command-line options or Python arguments."""

import os
from pathlib import Path
from typing import Annotated

from autotune.inputs import job_values as values
from autotune.inputs import task_values
from autotune.inputs.job_key import DRY_RUNS, JOB_COMMANDS, RUN, SEARCHES, Key
from autotune.inputs.other_formats import has_other_format
from autotune.inputs.sampler import SamplerOrName
from autotune.inputs.validation import PlaceOfKey, validated, with_plain_keys
from autotune.predict.gpus import split_count
from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput
from autotune.spec.optimizers import ALGORITHMS
from autotune.spec.samplers import INFORMED, SAMPLERS
from autotune.spec.workload import Factory

_KEYS_THAT_NAME_FILES = ("model", "base", "space")
_UNITS = {"memory": "B", "host_memory": "B", "time": "s", "trial_timeout": "s"}
_OR_CONTENT = "The content itself may stand here too."


class Job(Data):
    """A job as its user gave it, with every value checked and no file read yet.

    A field here is all that a new key needs to be in job files, the Python API, the commands' options and the schema.
    """

    model: Annotated[
        values.Model | None,
        Key("Hub id, or a folder with a config.json. No weights are needed.", "ID|DIR", in_a_file=_OR_CONTENT),
    ] = None
    batches: Annotated[
        values.PythonOnlyFunction,
        Key("A function that gives batches of a size, where the model is a function.", commands=()),
    ] = None
    loss: Annotated[
        values.PythonOnlyFunction,
        Key("A function that gives a batch's loss, where the model is a function.", commands=()),
    ] = None
    command: Annotated[
        values.Words | None,
        Key("Your own training command, in place of a model.", commands=()),  # `run` takes it after `--`
    ] = None
    python: Annotated[
        values.Text | None,
        Key("The environment that you train in, or its interpreter (default: your command's, else ours).", "PATH"),
    ] = None
    seq_len: Annotated[
        values.Tokens | None,
        Key("The longest sequence, like 4096 or 4k.", "N"),
    ] = None
    global_batch: Annotated[
        values.Batch | None,
        Key("Sequences per optimizer step, over all GPUs.", "N"),
    ] = None
    gpus: Annotated[
        values.Gpus | None,
        Key("Ranks of one trial (default: every GPU). Without GPUs, CPU processes.", "N"),
    ] = None
    gpu: Annotated[
        values.Gpu | None,
        Key(
            "The GPU to assume, like A100-80GB (default: this machine's device).",
            "NAME",
            commands=DRY_RUNS,
            meaning_in={"plan": "The GPU to assume, or several to compare, like H100,16xA100-80GB,L40S."},
            in_a_file="It is for estimate and plan, and may also be a GPU's figures. For plan it may be a list.",
        ),
    ] = None
    memory: Annotated[
        values.Size | None,
        Key("Limit per GPU, like 40GiB (default: 95% of what is free).", "SIZE"),
    ] = None
    host_memory: Annotated[
        values.Size | None,
        Key("Limit per node (default: 95% of what is free).", "SIZE"),
    ] = None
    precision: Annotated[
        values.PrecisionName | None,
        Key("What to train in (default: the base config's, else the device's best).", "bf16|fp16|fp32"),
    ] = None
    base: Annotated[
        values.TextOrContent | None,
        Key(
            "Your DeepSpeed or Accelerate config, and the baseline (default: stock ZeRO-3).",
            "FILE",
            in_a_file=_OR_CONTENT,
        ),
    ] = None
    baseline: Annotated[
        values.KnobValues,
        Key("What you run today outside the base config.", "KNOB=VALUE", is_repeatable=True),
    ] = {}
    space: Annotated[
        values.TextOrContent,
        Key(
            "What to search: default, wide, quick, zero3, low_memory, or a file.",
            "NAME|FILE",
            commands=SEARCHES,
            in_a_file=_OR_CONTENT,
        ),
    ] = "default"
    set: Annotated[
        values.KnobValues,
        Key("Pin a knob.", "KNOB=VALUE", is_repeatable=True),
    ] = {}
    lora_rank: Annotated[
        values.LoraRank | None,
        Key("Train LoRA adapters of this rank.", "N"),
    ] = None
    lora_targets: Annotated[
        values.LoraTargets,
        Key("The modules that get adapters (default: PEFT's for the model).", "A,B"),
    ] = []
    objective: Annotated[
        task_values.ObjectiveName,
        Key("What the model learns from: single answers, or pairs against a reference (default: sft).", "sft|dpo"),
    ] = "sft"
    quantize: Annotated[
        task_values.WeightFormat,
        Key("Frozen weights in bitsandbytes' formats, with --lora-rank (default: the model's own).", "4bit|8bit"),
    ] = None
    images: Annotated[
        task_values.Images | None,
        Key("Images in a sample, for a vision-language model (default: 1).", "N"),
    ] = None
    image_size: Annotated[
        task_values.ImageSize | None,
        Key("The size of those images in pixels, like 1024x768, or 448 for a square.", "WxH"),
    ] = None
    freeze: Annotated[
        task_values.Parts,
        Key("Parts of the model that do not train, such as vision.", "PART", is_repeatable=True),
    ] = []
    trust_remote_code: Annotated[
        task_values.Flag,
        Key("Run the model's own code, as in transformers."),
    ] = False
    optimizers: Annotated[
        values.Optimizers,
        Key(
            f"Also try: {', '.join(ALGORITHMS)}.",
            "A,B",
            meaning_in={"estimate": f"Also give the peak with: {', '.join(ALGORITHMS)}."},
        ),
    ] = []
    generate: Annotated[
        values.Tokens | None,
        Key("Evaluation generates this many tokens: count that in the peak.", "N"),
    ] = None
    nvme_path: Annotated[
        values.Text | None,
        Key("Where NVMe offload may write.", "DIR", commands=(*JOB_COMMANDS, "serve")),
    ] = None
    tokens: Annotated[
        values.TrainingTokens | None,
        Key("Tokens to train on, like 10B, for the hours and the cost.", "N", commands=DRY_RUNS),
    ] = None
    price: Annotated[
        values.Price | None,
        Key(
            "The price of a GPU hour, like 2.49.",
            "P",
            commands=DRY_RUNS,
            meaning_in={"plan": "The price of a GPU hour, like 2.49, or one for each GPU, like 2.5,1.4,0.9."},
            in_a_file="For several GPUs it is a list, or a mapping by their names.",
        ),
    ] = None
    trials: Annotated[
        values.Trials | None,
        Key(
            "Most search trials to launch, the baseline included.",
            "N",
            commands=SEARCHES,
            meaning_in={"plan": "Stop refining after this many dry runs."},
        ),
    ] = None
    time: Annotated[
        values.Seconds | None,
        Key("Deadline for everything, like 30m or 01:30:00.", "DURATION", commands=(*JOB_COMMANDS, "sweep")),
    ] = None
    sampler: Annotated[
        SamplerOrName,
        Key(
            "Who chooses the trials: dry runs corrected by trials, or Optuna's TPE or chance.",
            "|".join(SAMPLERS),
            commands=RUN,
        ),
    ] = INFORMED
    trial_timeout: Annotated[
        values.Seconds | None,
        Key("A trial with no progress for this long is hung.", "DURATION", commands=RUN),
    ] = None
    seed: Annotated[
        values.Seed,
        Key("Seed of the search, the weights and the batches.", "N"),
    ] = 0
    warm_start: Annotated[
        values.Text | None,
        Key("The run folder of a similar job, to start from.", "DIR", commands=RUN),
    ] = None
    out: Annotated[
        values.Text | None,
        Key(
            "The run folder. The same job on the same folder resumes.",
            "DIR",
            commands=SEARCHES,
            meaning_in={"plan": "For its report and its first config (default: under runs/)."},
        ),
    ] = None
    ray_address: Annotated[
        values.Text | None,
        Key("An existing Ray cluster (default: a private one).", "ADDR", commands=(*RUN, "serve")),
    ] = None
    server: Annotated[
        values.Text | None,
        Key("Run on a tuning service. Its token is in AUTOTUNE_TOKEN.", "URL", commands=RUN),
    ] = None

    @property
    def one_price(self) -> float | None:
        """The price of a GPU hour, once `read_job_and_gpus` has chosen it from any list or mapping."""
        return self.price if isinstance(self.price, float) else None

    @property
    def has_factory(self) -> bool:
        """Whether the model is a function of the user's, as it was given or already packed."""
        return callable(self.model) or isinstance(self.model, Factory)


def job_keys() -> dict[str, Key]:
    """Gives each field's `Key`, by the field's name."""
    keys = {}
    for name, field in Job.model_fields.items():
        (keys[name],) = [item for item in field.metadata if isinstance(item, Key)]
    return keys


def read_job(file: str | os.PathLike[str] | None, options: Config) -> Job:
    """Reads the job in `file`, and lays `options` over it."""
    from autotune.inputs.text.files import read_yaml  # here, because `--help` needs `Job` and none of the parsers

    given = parse_typed_job(options)
    if file is None:
        return given
    path = Path(file).expanduser()
    document = read_yaml(path)
    return laid_over(parse_typed_job(document.content, document.place, path.parent), given)


def parse_typed_job(content: Config, place: PlaceOfKey | None = None, folder: Path | None = None) -> Job:
    """Checks a job whose keys a person typed, in any letter case."""
    return parse_job(with_plain_keys(content, Job.model_fields, place), place, folder)


def parse_job(content: Config, place: PlaceOfKey | None = None, folder: Path | None = None) -> Job:
    """Checks a job's keys. If they come from a file, `place` says where each stands, and `folder` is the file's."""
    job = _with_counted_gpus(validated(Job, content, "a job", place), content.get("gpu"), place)
    return _with_files_in(folder, job) if folder else job


def laid_over(below: Job, above: Job) -> Job:
    """Gives `below` with the keys that `above` sets. Their knobs are merged."""
    changes = {key: getattr(above, key) for key in above.model_fields_set}
    changes["set"] = below.set | above.set
    changes["baseline"] = below.baseline | above.baseline
    return below.model_copy(update=changes)


def job_content(job: Job) -> Config:
    """Gives the job as JSON that `parse_job` reads back. A model that is a function travels apart."""
    left_out = {"batches", "loss"}
    if callable(job.model):
        left_out.add("model")
    content = job.model_dump(exclude_defaults=True, exclude=left_out)
    for key, unit in _UNITS.items():
        if key in content:
            content[key] = f"{content[key]:f}{unit}"
    if job.image_size:
        content["image_size"] = "x".join(map(str, job.image_size))
    if job.gpu:
        content["gpu"]["memory"] = f"{job.gpu.memory}B"
    return content


def notes_on_unused_keys(job: Job, command: str) -> list[str]:
    """Says which keys `command` has no use for. They are not refused, because one job file serves all commands."""
    given = [name for name, field in Job.model_fields.items() if getattr(job, name) != field.default]
    keys = job_keys()
    unused = [name for name in given if keys[name].commands and command not in keys[name].commands]
    return [f"`{command}` does not use these keys of the job: {', '.join(unused)}."] if unused else []


def _with_counted_gpus(job: Job, gpu: object, place: PlaceOfKey | None) -> Job:
    """A name such as 8xH100 also sets `gpus`."""
    name, count = split_count(gpu) if isinstance(gpu, str) else (gpu, None)
    if count is None:
        return job
    if job.gpus not in (None, count):
        problem = f"gpu: '{gpu}' asks for {count}, but gpus is {job.gpus}. Leave gpus out, or give gpu as '{name}'."
        raise BadInput(f"{place('gpu')}: {problem}" if place else problem)
    return job.model_copy(update={"gpus": count})


def _with_files_in(folder: Path, job: Job) -> Job:
    """A file that a job file names is looked for beside it first."""
    found = {}
    for key in _KEYS_THAT_NAME_FILES:
        name = getattr(job, key)
        if not isinstance(name, str):
            continue
        path = folder / name
        if path.is_file() or (path / "config.json").is_file() or (key == "model" and has_other_format(path)):
            found[key] = str(path)
    if job.python and (folder / job.python).exists():
        found["python"] = str(folder / job.python)
    return job.model_copy(update=found)
