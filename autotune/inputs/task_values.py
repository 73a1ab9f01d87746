"""The kinds of value of the keys that say how a model is trained, each with its parser and its shape in the schema."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from autotune.inputs.job_values import Names, WholeNumber, as_list, at_most
from autotune.spec import limits
from autotune.spec.errors import SCRIPT_ROUTE, BadInput, did_you_mean, plain_word
from autotune.spec.task import Objective, Quantize
from autotune.spec.units import parse_count, parse_flag

_OBJECTIVES = ("sft", "dpo")
_FORMATS = {
    **dict.fromkeys(("4bit", "4", "nf4", "int4"), "4bit"),
    **dict.fromkeys(("8bit", "8", "int8"), "8bit"),
}
_NO_FORMAT = ("none", "false", "no", "off")
_FORMATS_OF_CHECKPOINTS = ("gptq", "awq", "fp8", "mxfp4")
_PARTS = ("vision", "audio", "projector", "language", "encoder", "decoder", "embeddings")
_BETWEEN_SIDES = re.compile(r"[x*\N{MULTIPLICATION SIGN}]")


def _parse_objective(value: object) -> str:
    word = plain_word(value)
    if word in _OBJECTIVES:
        return word
    raise BadInput(
        f"'{value}' is not an objective that --model has. Give sft for the model's own loss, as in pretraining too, "
        f"or dpo. For any other, {SCRIPT_ROUTE}"
    )


def _parse_quantize(value: object) -> str | None:
    word = plain_word(value).replace("_", "").replace("bits", "bit")
    if word in _FORMATS:
        return _FORMATS[word]
    if word in _NO_FORMAT:
        return None
    if word in _FORMATS_OF_CHECKPOINTS:
        raise BadInput(f"{word} is the format of a checkpoint. Leave this out, and give that checkpoint as the model.")
    fix = did_you_mean(word, ("4bit", "8bit")) or "Write 4bit or 8bit."
    raise BadInput(f"'{value}' is not a format that weights can be loaded in. {fix}")


def _parse_image_size(value: object) -> tuple[int, int]:
    """Reads WxH, the side of a square, or a list of the width and the height."""
    sides = as_list(value)
    if isinstance(value, str):
        sides = _BETWEEN_SIDES.split(re.sub(r"px|pixels?", "", value.lower()))
    try:
        pixels = [parse_count(side, minimum=1) for side in sides]
    except BadInput:
        pixels = []
    if len(pixels) not in (1, 2):
        raise BadInput(f"'{value}' is not a size in pixels. Write it like 1024x768, or 448 for a square.")
    limits.check_limit(max(pixels), limits.MAX_IMAGE_SIDE, "pixels a side")
    return pixels[0], pixels[-1]


def _in_one_form(parts: list[str]) -> list[str]:
    """The order of parts makes no other job. Our words are read in any letter case, and modules keep theirs."""
    return sorted({part.lower() if part.lower() in _PARTS else part for part in parts})


_SIDE = {"type": ["integer", "string"], "minimum": 1}
_IMAGE_SIZE_SHAPE = _SIDE | {"type": ["integer", "string", "array"], "items": _SIDE, "minItems": 1, "maxItems": 2}
_QUANTIZE_SHAPE = {"enum": [*_FORMATS, "4-bit", "8-bit", 4, 8, "none", False]}

ObjectiveName = Annotated[Objective, BeforeValidator(_parse_objective), WithJsonSchema({"enum": list(_OBJECTIVES)})]
WeightFormat = Annotated[Quantize | None, BeforeValidator(_parse_quantize), WithJsonSchema(_QUANTIZE_SHAPE)]
Images = Annotated[WholeNumber, at_most(limits.MAX_IMAGES, "images in a sample")]
ImageSize = Annotated[tuple[int, int], BeforeValidator(_parse_image_size), WithJsonSchema(_IMAGE_SIZE_SHAPE)]
Parts = Annotated[Names, AfterValidator(_in_one_form)]
Flag = Annotated[bool, BeforeValidator(parse_flag), WithJsonSchema({"enum": [True, False, "yes", "no"]})]
