"""The kinds of value that a job's keys take. Each has its parser, and its shape in the JSON Schema."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, InstanceOf, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from autotune.inputs.command.words import parse_words
from autotune.inputs.prices import Prices, parse_prices
from autotune.inputs.validation import with_plain_keys
from autotune.knobs.registry import KNOBS, find_knob, parse_value
from autotune.predict.gpu_names import split_names
from autotune.predict.gpus import parse_gpu
from autotune.spec import limits
from autotune.spec.data import Candidate, Config
from autotune.spec.errors import BadInput, plain_word, suggest
from autotune.spec.facts import Precision
from autotune.spec.gpu import GpuSpec
from autotune.spec.optimizers import parse_optimizers
from autotune.spec.units import (
    parse_batch,
    parse_binary_count,
    parse_count,
    parse_duration,
    parse_size,
    parse_tokens,
    parse_training_tokens,
)
from autotune.spec.workload import Factory

ONLY_PLAN_COMPARES = "names several GPUs, which only `autotune plan` compares. Use that, or name one."
_PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _parse_precision(value: object) -> str:
    text = str(value).strip().lower()
    if text not in _PRECISIONS:
        raise BadInput(f"'{value}' is not a precision. {suggest(text, ['bf16', 'fp16', 'fp32'])}")
    return _PRECISIONS[text]


def _printable(value: object) -> str:
    text = str(value).strip()
    if isinstance(value, dict | list | bool) or not text:
        raise BadInput(f"'{value}' must be one name or path.")
    if not text.isprintable():
        raise BadInput(f"{str(value)!a} has a character that cannot be in a name or a path. Remove it.")
    return text


def _parse_name(value: object) -> str:
    name = _printable(value)
    limits.check_length(name, limits.MAX_NAME_BYTES)
    return name


def _parse_text(value: object) -> str:
    text = _printable(value)
    limits.check_length(text, limits.MAX_PATH_BYTES)
    for part in text.split("/"):
        limits.check_length(part, limits.MAX_FILE_NAME_BYTES)
    return os.path.expanduser(text)  # noqa: PTH111 (a Hub id or an address is not a path)


def _parse_text_or_content(value: object) -> str | Config:
    return value if isinstance(value, dict) else _parse_text(value)


def _parse_model(value: object) -> object:
    if callable(value) or isinstance(value, Factory):
        return value
    return _parse_text_or_content(value)


def _parse_knob_values(given: object) -> Candidate:
    """Reads a mapping, or KNOB=VALUE words."""
    if isinstance(given, dict):
        knobs = with_plain_keys(given, KNOBS)
        return {name: parse_value(name, value) for name, value in knobs.items()}
    values = {}
    for word in as_list(given):
        name, equals, value = str(word).partition("=")
        if not equals:
            raise BadInput(f"'{word}' must be KNOB=VALUE, like zero_stage=2.")
        values[find_knob(name.strip()).name] = parse_value(name.strip(), value)
    return values


def _parse_names(given: object) -> list[str]:
    """Reads a list, or text with commas."""
    names = []
    for item in as_list(given):
        names += _printable(item).replace(",", " ").split()
    return [_parse_name(name) for name in names]


def _parse_lora_targets(given: object) -> list[str]:
    """Modules keep their letter case. Only PEFT's own word for all of them is read in any."""
    return ["all-linear" if plain_word(name) == "all_linear" else name for name in _parse_names(given)]


def _parse_optimizers(given: object) -> list[str]:
    return parse_optimizers([plain_word(name) for name in _parse_names(given)])


def gpu_items(given: object) -> list[Any]:
    """Gives the names and descriptions in a list of GPUs, which may also be text with commas."""
    items: list[Any] = []
    for item in as_list(given):
        items += split_names(item) if isinstance(item, str) else [item]
    return items


def _parse_one_gpu(given: object) -> GpuSpec:
    items = gpu_items(given)
    if len(items) > 1:
        raise BadInput(ONLY_PLAN_COMPARES)
    if not items:
        raise BadInput("is empty. Name a GPU, like A100-80GB.")
    return parse_gpu(items[0])


def at_most(limit: int, what: str) -> AfterValidator:
    """Holds a number to a limit. `what` names the things that it counts."""

    def check(number: int) -> int:
        limits.check_limit(number, limit, what)
        return number

    return AfterValidator(check)


def as_list(given: object) -> list[Any]:
    """Lets a user write one value where a list of them may stand."""
    return list(given) if isinstance(given, list | tuple) else [given]


def _count_shape(minimum: int) -> WithJsonSchema:
    digits = r"^\s*\d[\d._]*([eE]\+?\d+)?\s*[A-Za-z ]*$"
    return WithJsonSchema({"type": ["integer", "string"], "minimum": minimum, "pattern": digits})


_SIZE_SHAPE = WithJsonSchema({"type": "string", "pattern": r"^\s*[\d.]+\s*([KkMmGgTt][Ii]?[Bb]?|[Bb])\s*$"})
_DURATION_SHAPE = WithJsonSchema(
    {"type": "string", "pattern": r"^\s*(([\d.]+\s*[A-Za-z]+\s*)+|\d+(-[\d:]+|:\d+:\d+))$"}
)
_NAME_OR_CONTENT_SHAPE = WithJsonSchema({"type": ["string", "object"]})
_WORDS_SHAPE = WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number"]}})
_GPUS_SHAPE = WithJsonSchema({"type": ["string", "object", "array"], "items": {"type": ["string", "object"]}})
_PRICE = {"type": ["number", "string"], "exclusiveMinimum": 0}
_PRICES_SHAPE = WithJsonSchema(
    _PRICE | {"type": ["number", "string", "array", "object"], "items": _PRICE, "additionalProperties": _PRICE}
)
_TRAINING_TOKENS_SHAPE = WithJsonSchema({"type": ["number", "string"], "minimum": 1})
_KNOBS_SHAPE = WithJsonSchema(
    {
        "type": ["object", "array", "string"],
        "properties": {name: {"description": knob.meaning} for name, knob in KNOBS.items()},
        "additionalProperties": False,
    }
)

Count = Annotated[int, BeforeValidator(lambda value: parse_count(value, 1)), _count_shape(1)]
Trials = Annotated[Count, at_most(limits.MAX_TRIALS, "trials")]
WholeNumber = Annotated[int, BeforeValidator(lambda value: parse_count(value, 0)), _count_shape(0)]
Seed = Annotated[WholeNumber, at_most(limits.MAX_SEED, "for a seed")]
Tokens = Annotated[int, BeforeValidator(parse_tokens), _count_shape(1)]
Batch = Annotated[int, BeforeValidator(parse_batch), _count_shape(1)]
_BinaryCount = Annotated[int, BeforeValidator(parse_binary_count), _count_shape(1)]
Gpus = Annotated[_BinaryCount, at_most(limits.MAX_GPUS, "GPUs")]
LoraRank = Annotated[_BinaryCount, at_most(limits.MAX_LORA_RANK, "for a rank")]
Size = Annotated[int, BeforeValidator(parse_size), _SIZE_SHAPE]
Seconds = Annotated[float, BeforeValidator(parse_duration), _DURATION_SHAPE]
Text = Annotated[str, BeforeValidator(_parse_text)]
Name = Annotated[str, BeforeValidator(_parse_name)]
TextOrContent = Annotated[str | Config, BeforeValidator(_parse_text_or_content), _NAME_OR_CONTENT_SHAPE]
Names = Annotated[list[str], BeforeValidator(_parse_names), _WORDS_SHAPE]
LoraTargets = Annotated[list[str], BeforeValidator(_parse_lora_targets), _WORDS_SHAPE]
Words = Annotated[list[str], BeforeValidator(parse_words), _WORDS_SHAPE]
Function = Callable[..., Any]
PythonOnlyFunction = SkipJsonSchema[Function | None]
Model = Annotated[str | InstanceOf[Factory] | Config | Function, BeforeValidator(_parse_model), _NAME_OR_CONTENT_SHAPE]
Gpu = Annotated[GpuSpec, BeforeValidator(_parse_one_gpu), _GPUS_SHAPE]
TrainingTokens = Annotated[int, BeforeValidator(parse_training_tokens), _TRAINING_TOKENS_SHAPE]
Price = Annotated[Prices, BeforeValidator(parse_prices), _PRICES_SHAPE]
PrecisionName = Annotated[Precision, BeforeValidator(_parse_precision), WithJsonSchema({"enum": list(_PRECISIONS)})]
Optimizers = Annotated[list[str], BeforeValidator(_parse_optimizers), _WORDS_SHAPE]
KnobValues = Annotated[Candidate, BeforeValidator(_parse_knob_values), _KNOBS_SHAPE]
