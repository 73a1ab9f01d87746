"""What the user wants tuned: a job file, command-line options or Python arguments."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, InstanceOf

from autotune.spec.cards import Card, parse_card
from autotune.spec.command import parse_words
from autotune.spec.data import Candidate, Config, Data
from autotune.spec.errors import BadInput, suggest
from autotune.spec.facts import Precision
from autotune.spec.files import read_yaml
from autotune.spec.knobs import parse_value
from autotune.spec.optimizers import parse_optimizers
from autotune.spec.units import parse_count, parse_duration, parse_size
from autotune.spec.validation import validated
from autotune.spec.workload import Factory

_PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _precision(value: object) -> str:
    if (text := str(value).strip().lower()) not in _PRECISIONS:
        raise BadInput(f"'{value}' is not a precision. {suggest(text, ['bf16', 'fp16', 'fp32'])}")
    return _PRECISIONS[text]


def _text(value: object) -> str:
    if isinstance(value, dict | list | bool) or not str(value).strip():
        raise BadInput(f"'{value}' must be one name or path.")
    if not str(value).strip().isprintable():
        raise BadInput(f"{str(value)!a} has a character that cannot be in a name or a path. Remove it.")
    return os.path.expanduser(str(value).strip())  # noqa: PTH111 (a Hub id or an address is not a path)


def _text_or_content(value: object) -> str | Config:
    return value if isinstance(value, dict) else _text(value)


def _model(value: object) -> object:
    return value if callable(value) or isinstance(value, Factory) else _text_or_content(value)


def _knob_values(given: object) -> Candidate:
    """From a mapping, or from KNOB=VALUE words."""
    if isinstance(given, dict):
        return {name: parse_value(name, value) for name, value in given.items()}
    values = {}
    for word in given if isinstance(given, list | tuple) else [given]:
        name, equals, value = str(word).partition("=")
        if not equals:
            raise BadInput(f"'{word}' must be KNOB=VALUE, like zero_stage=2.")
        values[name.strip()] = parse_value(name.strip(), value)
    return values


def _names(given: object) -> list[str]:
    """From a list, or from text with commas."""
    items = given if isinstance(given, list | tuple) else [given]
    return [name for item in items for name in _text(item).replace(",", " ").split()]


def _counted_from(least: int) -> Callable[[object], int]:
    return lambda value: parse_count(value, least)


Count = Annotated[int, BeforeValidator(_counted_from(1))]
Size = Annotated[int, BeforeValidator(parse_size)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Text = Annotated[str, BeforeValidator(_text)]
TextOrContent = Annotated[str | Config, BeforeValidator(_text_or_content)]
Names = Annotated[list[str], BeforeValidator(_names)]
Function = Callable[..., Any]
KnobValues = Annotated[Candidate, BeforeValidator(_knob_values)]


class Job(Data):
    model: Annotated[str | InstanceOf[Factory] | Config | Function, BeforeValidator(_model)] | None = None
    batches: Function | None = None
    loss: Function | None = None
    command: Annotated[list[str], BeforeValidator(parse_words)] | None = None
    seq_len: Count | None = None
    global_batch: Count | None = None
    gpus: Count | None = None
    gpu: Annotated[Card, BeforeValidator(parse_card)] | None = None
    memory: Size | None = None
    host_memory: Size | None = None
    precision: Annotated[Precision, BeforeValidator(_precision)] | None = None
    base: TextOrContent | None = None
    baseline: KnobValues = {}
    space: TextOrContent = "default"
    set: KnobValues = {}
    lora_rank: Count | None = None
    lora_targets: Names = []
    optimizers: Annotated[Names, AfterValidator(parse_optimizers)] = []
    generate: Count | None = None
    nvme_path: Text | None = None
    trials: Count | None = None
    time: Seconds | None = None
    trial_timeout: Seconds | None = None
    seed: Annotated[int, BeforeValidator(_counted_from(0))] = 0
    warm_start: Text | None = None
    out: Text | None = None
    ray_address: Text | None = None
    server: Text | None = None


def read_job(file: str | os.PathLike[str] | None, options: Config) -> Job:
    """The job in `file`, with `options` laid over it."""
    given = parse_job(options)
    if file is None:
        return given
    path = Path(file).expanduser()
    document = read_yaml(path)
    return laid_over(parse_job(document.content, document.place, path.parent), given)


def parse_job(content: Config, place: Callable[[str], str] | None = None, folder: Path | None = None) -> Job:
    """`place` says where a key stands, and `folder` is that of the file."""
    job = validated(Job, content, "a job", place)
    return _beside(job, folder) if folder else job


def laid_over(below: Job, above: Job) -> Job:
    changes = {key: getattr(above, key) for key in above.model_fields_set}
    return below.model_copy(
        update=changes | {"set": below.set | above.set, "baseline": below.baseline | above.baseline}
    )


def job_content(job: Job) -> Config:
    """As JSON that `parse_job` reads back. A model that is a function travels apart."""
    content = job.model_dump(
        exclude_defaults=True, exclude={"batches", "loss", "gpu", *["model"] * callable(job.model)}
    )
    units = {"memory": "B", "host_memory": "B", "time": "s", "trial_timeout": "s"}
    return content | {key: f"{content[key]:f}{unit}" for key, unit in units.items() if key in content}


def _beside(job: Job, folder: Path) -> Job:
    """A file that a job file names is looked for beside it first."""
    found: dict[str, Any] = {}
    for key in ("model", "base", "space"):
        value = getattr(job, key)
        if isinstance(value, str) and ((folder / value).is_file() or (folder / value / "config.json").is_file()):
            found[key] = str(folder / value)
    return job.model_copy(update=found)
