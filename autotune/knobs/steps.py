"""What the user must do, besides using the DeepSpeed config, to train with a candidate."""

import shlex
from collections.abc import Iterable

from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.knob import Knob
from autotune.knobs.registry import knobs_in
from autotune.knobs.task_steps import task_steps
from autotune.spec.data import Candidate, Config
from autotune.spec.setup import Setup

EXPORT_STEP = "`autotune export RUN_DIR --for command` makes these changes in copies of your files"


def outside_config(setup: Setup, candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    """Gives the steps for someone who writes their own loop round a Hugging Face model."""
    knob_steps = steps_for(knobs_in(candidate), candidate, config, setup)
    return task_steps(setup) + knob_steps + environment_steps(environment)


def factory_steps(setup: Setup, candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    """Gives the steps for a factory, whose model is built whole and then set up by `result.initialize`."""
    first = "engine: result.initialize(model) sets checkpointing, attention, compile and the optimizer"
    knobs = [knob for knob in (MICRO_BATCH, OPTIMIZER) if knob.name in candidate]
    return [first, *steps_for(knobs, candidate, config, setup), *environment_steps(environment)]


def steps_for(knobs: Iterable[Knob], candidate: Candidate, config: Config, setup: Setup) -> list[str]:
    """Gives the steps that apply these of the candidate's knobs in code."""
    steps = []
    for knob in sorted(knobs, key=lambda knob: knob.step_order):
        steps += knob.user_steps(candidate, config, setup)
    return steps


def environment_steps(environment: dict[str, str]) -> list[str]:
    """Gives the step that sets these variables, if there are any."""
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in environment.items())
    return [f"environment: {variables}"] if environment else []
