"""Says in a run's answer what to change, in the terms of the user's own command and files."""

import json
import shlex
from typing import Any

from autotune.export.command import settings_text
from autotune.export.command.arguments import wanted_changes
from autotune.export.command.sources import Route, Sources
from autotune.knobs.steps import EXPORT_STEP, environment_steps
from autotune.spec.allocator import ALLOCATOR_VARIABLE
from autotune.spec.data import Candidate, Config
from autotune.spec.setup import Setup
from autotune.spec.workload import Script

_TAKES_THE_CONFIG = {
    "trainer": "the Trainer's arguments, as deepspeed=",
    "accelerate": "the Accelerator, in a DeepSpeedPlugin(hf_ds_config=...)",
    "deepspeed": "deepspeed.initialize",
}


def script_steps(setup: Setup, candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    """Gives the changes to the user's own command, files or script. What they already do gets no step."""
    return [*_steps(setup, candidate, config, environment, "ds_config.json"), EXPORT_STEP]


def planned_steps(setup: Setup, candidate: Candidate, config: Config, environment: dict[str, str]) -> list[str]:
    """Gives those changes for a config that was only dry-run, and so cannot be exported."""
    return _steps(setup, candidate, config, environment, "planned_ds_config.json")


def _steps(setup: Setup, candidate: Candidate, config: Config, environment: dict[str, str], file: str) -> list[str]:
    script = setup.script
    assert script
    sources = Sources(script, own_words(script))
    wanted = wanted_changes(setup, sources, candidate, config)
    steps = [config_step(script, sources, file)]
    in_file = {name: value for name, value in wanted.arguments.items() if sources.is_in_the_file(name)}
    if sources.arguments_file and in_file:
        keys = ", ".join(f"{name}: {settings_text.show(value)}" for name, value in in_file.items())
        steps.append(f"in {sources.arguments_file.name}: {keys}")
    words = []
    for name, value in wanted.arguments.items():
        if name not in in_file:
            words += [f"--{name}", as_word(value)]
    if words:
        steps.append(f"Trainer arguments: {shlex.join(words)}")
    return [*steps, *wanted.in_code, *environment_steps(new_variables(script, environment))]


def own_words(script: Script) -> list[str]:
    """Gives the words of the program that the user starts, with any shell's variables filled in."""
    if not script.origin:
        return script.launch.arguments
    return script.origin.line or script.origin.words


def new_variables(script: Script, environment: dict[str, str]) -> dict[str, str]:
    """Gives those of the trials' variables that the command and the script do not set, or that a knob has changed."""
    own = script.launch.environment
    changed = {
        name: value for name, value in environment.items() if name == ALLOCATOR_VARIABLE and value != own.get(name)
    }
    return {name: value for name, value in environment.items() if name not in own} | changed


def as_word(value: Any) -> str:
    """Writes an argument's value as a command line takes it."""
    return json.dumps(value) if isinstance(value, dict) else str(value)


def config_step(script: Script, sources: Sources, config: str) -> str:
    """Says how the script gets the DeepSpeed config in the file `config`."""
    option = sources.config_option or "deepspeed"
    instead = f", in place of your own {sources.config_file.name}" if sources.config_file else ""
    if sources.route is Route.ARGUMENT and sources.arguments_file and sources.is_in_the_file(option):
        return f"config: in {sources.arguments_file.name}, set {option} to {config}{instead}"
    if sources.route is Route.ARGUMENT:
        return f"config: give {config} to --{option}{instead}"
    if sources.route is Route.ACCELERATE:
        file = sources.accelerate_file.name if sources.accelerate_file else "an Accelerate config"
        return f"config: in {file}, set deepspeed_config_file to {config}{instead or ', with no other DeepSpeed key'}"
    return f"config: in {sources.script_name}, give {config} to {_TAKES_THE_CONFIG[script.survey.framework]}{instead}"
