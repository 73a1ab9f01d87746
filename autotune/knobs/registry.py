"""All knobs by name, in the order in which a candidate's values are chosen."""

import importlib
import pkgutil
from collections.abc import Mapping

from autotune.knobs import families
from autotune.knobs.knob import Knob
from autotune.knobs.quantized_weights import why_not_with_weights
from autotune.spec.data import Candidate, Value
from autotune.spec.errors import BadInput, plain_word, suggest
from autotune.spec.parallel import LAYOUT_KNOBS
from autotune.spec.setup import Setup

# The knobs of release 0.1.0, which every candidate has wherever they apply. Never add to this list. Any other knob is
# optional: it is part only of a job that asks for it, so that it changes no stored run and no default folder.
FIRST_KNOBS = (
    "zero_stage",
    "micro_batch",
    "prefetch_bucket_size",
    "max_live_parameters",
    "max_reuse_distance",
    "param_persistence_threshold",
    "reduce_bucket_size",
    "allgather_bucket_size",
    "sub_group_size",
    "overlap_comm",
    "offload_optimizer",
    "offload_param",
    "checkpointing",
    "offload_activations",
    "compile",
    "attention",
    "optimizer",
)


def _find_knobs() -> dict[str, Knob]:
    found: dict[str, Knob] = {}
    for family in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        for knob in importlib.import_module(family.name).KNOBS:
            found[knob.name] = knob
    stage, *others = FIRST_KNOBS
    # The layout decides which micro batches there are, so it comes before them.
    first = {name: found.pop(name) for name in (stage, *LAYOUT_KNOBS, *others)}
    return first | found


KNOBS = _find_knobs()
MAIN_KNOBS = [name for name, knob in KNOBS.items() if knob.is_main]


def is_optional(name: str) -> bool:
    """Tells whether the knob came after the first release, and so is part only of a job that asks for it."""
    return name not in FIRST_KNOBS


def find_knob(name: object) -> Knob:
    """Gives the knob that a user named, or raises `BadInput`."""
    knob = KNOBS.get(plain_word(name))
    if not knob:
        raise BadInput(f"'{name}' is not a knob. {suggest(name, KNOBS)}")
    return knob


def parse_value(name: object, value: object) -> Value:
    """Reads a knob's value as a user wrote it, or raises `BadInput`."""
    knob = find_knob(name)
    try:
        return knob.parse(value)
    except BadInput as error:
        problem = "has no value. Write one, or leave the knob out." if value in (None, "") else error
        raise BadInput(f"{name}: {problem}") from None


def knobs_in(candidate: Mapping[str, Value]) -> list[Knob]:
    """Gives the knobs that a candidate has a value for, in their order."""
    return [knob for name, knob in KNOBS.items() if name in candidate]


def knobs_for_a_line(candidate: Candidate) -> Candidate:
    """Gives the main knobs, and after them the notable ones that are on."""
    knobs = knobs_in(candidate)
    main = [knob for knob in knobs if knob.is_main]
    switched_on = [knob for knob in knobs if knob.is_notable and knob.is_on(candidate)]
    return {knob.name: candidate[knob.name] for knob in main + switched_on}


def why_not_value(name: str, value: Value, setup: Setup) -> str | None:
    """Says why no candidate of this job can have the value, or gives None."""
    if name in setup.absent_knobs:
        return "this workload has no such setting that can be changed from outside. Leave this knob out"
    return KNOBS[name].why_not(value, setup)


def why_not_together(candidate: Candidate, setup: Setup) -> str | None:
    """Says why this combination cannot run and what would, or gives None."""
    for knob in knobs_in(candidate):
        reason = knob.why_not_with(candidate, setup)
        if reason:
            return reason
    return why_not_with_weights(candidate, setup)


def show_value(value: Value) -> str:
    """Writes a value as a user would type it."""
    return str(value).lower()


def describe(candidate: Candidate) -> str:
    """Writes a candidate as KNOB=VALUE words."""
    return " ".join(f"{name}={show_value(value)}" for name, value in candidate.items())
