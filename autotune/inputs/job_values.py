"""The kinds of value that a job's keys take. Each has its parser, and its shape in the JSON Schema."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, InstanceOf, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from autotune.inputs.command.words import parse_words
from autotune.knobs.registry import KNOBS, parse_value
from autotune.predict.gpus import parse_gpu
from autotune.spec.data import Candidate, Config
from autotune.spec.errors import BadInput, suggest
from autotune.spec.facts import Precision
from autotune.spec.gpu import GpuSpec
from autotune.spec.optimizers import parse_optimizers
from autotune.spec.units import parse_count, parse_duration, parse_size
from autotune.spec.workload import Factory

_PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _parse_precision(value: object) -> str:
    text = str(value).strip().lower()
    if text not in _PRECISIONS:
        raise BadInput(f"'{value}' is not a precision. {suggest(text, ['bf16', 'fp16', 'fp32'])}")
    return _PRECISIONS[text]


def _parse_text(value: object) -> str:
    text = str(value).strip()
    if isinstance(value, dict | list | bool) or not text:
        raise BadInput(f"'{value}' must be one name or path.")
    if not text.isprintable():
        raise BadInput(f"{str(value)!a} has a character that cannot be in a name or a path. Remove it.")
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
        return {name: parse_value(name, value) for name, value in given.items()}
    values = {}
    for word in as_list(given):
        name, equals, value = str(word).partition("=")
        if not equals:
            raise BadInput(f"'{word}' must be KNOB=VALUE, like zero_stage=2.")
        values[name.strip()] = parse_value(name.strip(), value)
    return values


def _parse_names(given: object) -> list[str]:
    """Reads a list, or text with commas."""
    names = []
    for item in as_list(given):
        names += _parse_text(item).replace(",", " ").split()
    return names


def as_list(given: object) -> list[Any]:
    """Lets a user write one value where a list of them may stand."""
    return list(given) if isinstance(given, list | tuple) else [given]


def _count_shape(minimum: int) -> WithJsonSchema:
    digits = r"^\s*\d[\d._]*([eE]\+?\d+)?\s*$"
    return WithJsonSchema({"type": ["integer", "string"], "minimum": minimum, "pattern": digits})


_SIZE_SHAPE = WithJsonSchema({"type": "string", "pattern": r"^\s*[\d.]+\s*([KkMmGgTt][Ii]?)?[Bb]\s*$"})
_DURATION_SHAPE = WithJsonSchema({"type": "string", "pattern": r"^\s*([\d.]+\s*[A-Za-z]+\s*)+$"})
_NAME_OR_CONTENT_SHAPE = WithJsonSchema({"type": ["string", "object"]})
_WORDS_SHAPE = WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number"]}})
_KNOBS_SHAPE = WithJsonSchema(
    {
        "type": ["object", "array", "string"],
        "properties": {name: {"description": knob.meaning} for name, knob in KNOBS.items()},
        "additionalProperties": False,
    }
)

Count = Annotated[int, BeforeValidator(lambda value: parse_count(value, 1)), _count_shape(1)]
Seed = Annotated[int, BeforeValidator(lambda value: parse_count(value, 0)), _count_shape(0)]
Size = Annotated[int, BeforeValidator(parse_size), _SIZE_SHAPE]
Seconds = Annotated[float, BeforeValidator(parse_duration), _DURATION_SHAPE]
Text = Annotated[str, BeforeValidator(_parse_text)]
TextOrContent = Annotated[str | Config, BeforeValidator(_parse_text_or_content), _NAME_OR_CONTENT_SHAPE]
Names = Annotated[list[str], BeforeValidator(_parse_names), _WORDS_SHAPE]
Words = Annotated[list[str], BeforeValidator(parse_words), _WORDS_SHAPE]
Function = Callable[..., Any]
PythonOnlyFunction = SkipJsonSchema[Function | None]
Model = Annotated[str | InstanceOf[Factory] | Config | Function, BeforeValidator(_parse_model), _NAME_OR_CONTENT_SHAPE]
Gpu = Annotated[GpuSpec, BeforeValidator(parse_gpu), _NAME_OR_CONTENT_SHAPE]
PrecisionName = Annotated[Precision, BeforeValidator(_parse_precision), WithJsonSchema({"enum": list(_PRECISIONS)})]
Optimizers = Annotated[Names, AfterValidator(parse_optimizers)]
KnobValues = Annotated[Candidate, BeforeValidator(_parse_knob_values), _KNOBS_SHAPE]
