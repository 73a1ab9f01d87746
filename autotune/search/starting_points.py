"""The candidates that an exploration starts from: the lean ones, and one with buffers of a moderate size."""

from autotune.knobs.families.model import OFFLOAD_ACTIVATIONS
from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.space import Space
from autotune.spec.data import Candidate, Value

# Each usually saves more memory than the one before, and costs more time.
OFFLOAD_STEPS: tuple[Candidate, ...] = (
    {},
    {OFFLOAD_ACTIVATIONS.name: True},
    {OFFLOAD_OPTIMIZER.name: "cpu"},
    {OFFLOAD_OPTIMIZER.name: "cpu", OFFLOAD_PARAM.name: "cpu", OFFLOAD_ACTIVATIONS.name: True},
)


def lean(space: Space, stage: int, **changes: Value) -> Candidate:
    """Gives the candidate of a stage that should need the least memory without offload, with `changes`."""
    wanted = {knob.name: knob.lean_value for knob in space.knobs if knob.lean_value is not None}
    wanted |= {ZERO_STAGE.name: stage} | changes
    optimizer = OPTIMIZER.leanest(space.nearest(wanted), space)
    if optimizer:
        wanted.setdefault(OPTIMIZER.name, optimizer)
    return space.nearest(wanted)


def leanest(space: Space, stage: int) -> Candidate:
    """Gives the candidate of a stage that should need the least device memory of all."""
    return lean(space, stage, **OFFLOAD_STEPS[-1])


def moderate(space: Space, start: Candidate) -> Candidate:
    """Gives `start` with buffers of about a layer, which have most of the speed of larger ones for little memory."""
    wanted = dict(start)
    for knob in space.knobs:
        value = knob.moderate_value(space.setup)
        if value is not None:
            wanted[knob.name] = value
    return space.nearest(wanted)
