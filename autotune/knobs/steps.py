"""What the user must do, besides using the DeepSpeed config, to train with a candidate."""

import shlex
from collections.abc import Iterable

from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.knob import Knob
from autotune.knobs.registry import KNOBS, knobs_in
from autotune.spec.data import Candidate, Config
from autotune.spec.workload import Survey

_WHERE_THE_CONFIG_GOES = {
    "trainer": "--deepspeed",
    "accelerate": "deepspeed_config_file in the Accelerate config (with no other DeepSpeed key), or to DeepSpeedPlugin",
    "deepspeed": "deepspeed.initialize",
}


def outside_config(candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    """Gives the steps for someone who writes their own loop round a Hugging Face model."""
    return _steps(knobs_in(candidate), candidate, config, environment)


def factory_steps(candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    """Gives the steps for a factory, whose model is built whole and then set up by `result.initialize`."""
    first = "engine: result.initialize(model) sets checkpointing, attention, compile and the optimizer"
    knobs = [OPTIMIZER] if OPTIMIZER.name in candidate else []
    return [first, *_steps(knobs, candidate, config, environment)]


def script_steps(survey: Survey, candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    """Gives the changes to the user's own command or script. What it already does gets no step."""
    changed = _changed_knobs(survey, candidate)
    steps = [f"config: give ds_config.json to {_WHERE_THE_CONFIG_GOES[survey.framework]}"]
    if survey.framework != "trainer":
        return steps + _steps(changed, candidate, config, environment)
    words, without_arguments = [], []
    for knob in (MICRO_BATCH, *changed):
        arguments = knob.trainer_arguments(candidate, config)
        if arguments is None:
            without_arguments.append(knob)
            continue
        for name, value in arguments.items():
            words += [f"--{name}", str(value)]
    steps.append(f"Trainer arguments: {shlex.join(words)}")
    return steps + _steps(without_arguments, candidate, config, environment)


def _changed_knobs(survey: Survey, candidate: Candidate) -> list[Knob]:
    """Gives the knobs outside the config in which the candidate differs from the script."""
    names = set()
    for knob in knobs_in(candidate):
        if knob.name in survey.knobs and candidate[knob.name] != survey.knobs[knob.name]:
            names.add(knob.applied_with or knob.name)
    return [knob for name, knob in KNOBS.items() if name in names]


def _steps(knobs: Iterable[Knob], candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    steps = []
    for knob in sorted(knobs, key=lambda knob: knob.step_order):
        steps += knob.user_steps(candidate, config)
    if environment:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in environment.items())
        steps.append(f"environment: {variables}")
    return steps
