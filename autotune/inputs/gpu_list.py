"""Reads a job for `plan` or `estimate`, which may name several GPUs and a price for each.

A `Job` has one card, so a list of them is taken out before the job is checked.
"""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.job import Job, laid_over, parse_job
from autotune.inputs.job_values import ONLY_PLAN_COMPARES, gpu_items
from autotune.inputs.prices import Prices
from autotune.inputs.text.files import read_yaml
from autotune.inputs.validation import PlaceOfKey, with_plain_keys
from autotune.predict.gpus import parse_gpu, split_count
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, plain_word
from autotune.spec.gpu import GpuSpec
from autotune.spec.limits import MAX_COMPARED_GPUS
from autotune.spec.units import counted


@dataclass(frozen=True)
class GpuChoice:
    """One item of a list of GPUs."""

    card: GpuSpec
    count: int | None  # None leaves it to the job's `gpus`
    price: float | None = None

    @property
    def name(self) -> str:
        """The item as it would be written, such as 8xH100-80GB."""
        return f"{self.count}x{self.card.name}" if self.count else self.card.name

    def job_keys(self, shared: Job) -> Config:
        """Gives the keys that make the job for this item of the one that all items share."""
        return {"gpu": self.card, "gpus": self.count or shared.gpus, "price": self.price}


@dataclass(frozen=True)
class _Source:
    """The keys of a job file, or the options."""

    job: Job  # without its `gpu`, if that is a list
    choices: list[GpuChoice]  # one or several, or none if it names no GPU
    place: PlaceOfKey | None

    def refusal(self, key: str, problem: str) -> BadInput:
        return _refusal(self.place, key, problem)


def read_job_and_gpus(
    file: str | os.PathLike[str] | None, options: Config, may_compare: bool = True
) -> tuple[Job, list[GpuChoice]]:
    """Gives a job for one GPU at one price, or else what several GPUs share together with each of them."""
    above = _source(options, None, None)
    below = _file_source(Path(file).expanduser()) if file is not None else _Source(Job(), [], None)
    job = laid_over(below.job, above.job)
    naming = above if above.choices else below
    if len(naming.choices) > 1 and not may_compare:
        raise naming.refusal("gpu", ONLY_PLAN_COMPARES)
    if len(naming.choices) > 1:
        _check_items(naming, job.gpus, above.job.gpus)
    pricing = above if above.job.price is not None else below
    # A file's list of prices goes with that file's GPUs, also where an option names others.
    listed = pricing.choices or naming.choices
    try:
        prices = _prices_of(naming.choices, _by_name(job.price, listed), job.gpus)
    except BadInput as error:
        raise pricing.refusal("price", str(error)) from None
    if len(naming.choices) <= 1:
        return job.model_copy(update={"price": prices[0]}), []
    choices = [dataclasses.replace(each, price=price) for each, price in zip(naming.choices, prices, strict=True)]
    return job.model_copy(update={"gpu": None, "price": None}), choices


def _file_source(path: Path) -> _Source:
    document = read_yaml(path)
    return _source(document.content, document.place, path.parent)


def _source(typed: Config, place: PlaceOfKey | None, folder: Path | None) -> _Source:
    content = with_plain_keys(typed, Job.model_fields, place)
    items = [] if content.get("gpu") is None else gpu_items(content["gpu"])
    if len(items) > MAX_COMPARED_GPUS:
        raise _refusal(place, "gpu", f"lists {len(items)} GPUs. Compare at most {MAX_COMPARED_GPUS} at a time.")
    if items:
        content["gpu"] = items[0] if len(items) == 1 else None
    job = parse_job(content, place, folder)
    choices = []
    for item in items:
        alone = parse_job({"gpu": item}, place)
        if alone.gpu:
            choices.append(GpuChoice(alone.gpu, alone.gpus))
    if len(choices) < len(items):
        raise _refusal(place, "gpu", "has an empty item. Remove it.")
    return _Source(job, choices, place)


def _check_items(source: _Source, gpus: int | None, gpus_option: int | None) -> None:
    seen = set()
    for choice in source.choices:
        item = (choice.card.name, choice.count or gpus)
        if item in seen:
            problem = f"{choice.name} is listed twice. Keep one, or give each described GPU a name of its own."
            raise source.refusal("gpu", problem)
        seen.add(item)
    counts = {choice.count for choice in source.choices}
    if gpus_option and None not in counts and counts != {gpus_option}:
        raise BadInput("gpus: every GPU of the list has a count of its own. Leave out gpus, or those counts.")


def _by_name(prices: Prices | None, choices: list[GpuChoice]) -> float | dict[str, float] | None:
    if not isinstance(prices, list):
        return prices
    if len(prices) != len(choices):
        cards = f"{len(choices)} GPUs are" if len(choices) > 1 else "one GPU is"
        raise BadInput(
            f"has {counted(len(prices), 'price')}, and {cards} asked about. "
            "Give one for each, with a point before any decimals."
        )
    return {choice.name: price for choice, price in zip(choices, prices, strict=True)}


def _prices_of(
    choices: list[GpuChoice], prices: float | dict[str, float] | None, gpus: int | None
) -> list[float | None]:
    """Gives each choice's price, or the one for this machine's device if there is no choice."""
    if not isinstance(prices, dict):
        return [prices] * max(1, len(choices))
    if not choices:
        raise BadInput("names GPUs, and the job names none. Give --gpu, or one price alone.")
    return [_price_of(choice, prices, choice.count or gpus) for choice in choices]


def _price_of(choice: GpuChoice, prices: dict[str, float], count: int | None) -> float:
    """A price for this many of the card wins over one for the card. Prices of other cards do no harm."""
    card = choice.card.name
    for wanted in (count, None):
        found = {price for name, price in prices.items() if _is_name_of(name, card, wanted)}
        if len(found) > 1:
            raise BadInput(f"has several prices for {card}, under different names. Keep one.")
        if found:
            return found.pop()
    raise BadInput(f"has none for {choice.name}, only for {', '.join(prices)}. Add one, like {card}=2.49.")


def _is_name_of(name: str, card: str, count: int | None) -> bool:
    if plain_word(name) == plain_word(f"{count}x{card}" if count else card):  # as for a described card
        return True
    try:
        return parse_gpu(name).name == card and split_count(name)[1] == count
    except BadInput:
        return False


def _refusal(place: PlaceOfKey | None, key: str, problem: str) -> BadInput:
    return BadInput(f"{place(key)}: {key}: {problem}" if place else f"{key}: {problem}")
