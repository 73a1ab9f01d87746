"""What one framework's export consists of, and the pieces of text that they share."""

import json
import shlex
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from autotune.export.winner import Winner
from autotune.knobs.knob import Knob
from autotune.knobs.registry import describe
from autotune.spec.data import Config

CONFIG_FILE = "ds_config.json"


@dataclass(frozen=True)
class Bundle:
    """The files of one framework's export, and what the user is told about them."""

    files: dict[str, str]  # each one's text, by name
    steps: list[str]  # how to use them
    command: str
    cautions: list[str] = field(default_factory=list)  # what the framework cannot express, or the user must supply


def as_json(content: Config) -> str:
    """Gives the text of a JSON file."""
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def as_yaml(content: Config, comment: str) -> str:
    """Gives the text of a YAML file that opens with a comment."""
    return f"# {comment}\n{yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=1000)}"


def code(*lines: str) -> list[str]:
    """Indents lines of code, so that they stand out among the steps."""
    return [f"    {line}" for line in lines]


def shell(environment: dict[str, str], words: list[str], import_from: Path | None = None) -> str:
    """Gives a command for a shell. With `import_from`, Python finds the modules in that folder."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    if import_from:
        variables.append(f"PYTHONPATH={shlex.quote(str(import_from))}${{PYTHONPATH:+:$PYTHONPATH}}")
    return " ".join([*variables, shlex.join(words)])


def torchrun_options(winner: Winner) -> list[str]:
    """Gives the options with which torchrun starts the ranks that the trials had."""
    options = []
    if winner.nodes > 1:
        options.append(f"--nnodes={winner.nodes}")
    options.append(f"--nproc_per_node={winner.setup.ranks_per_node}")
    return options


def stand_ins(winner: Winner, auto_keys: Container[str] = ()) -> list[str]:
    """Gives a caution about the assumed values that the framework does not fill in, if there are any."""
    values = [f"{key}={value}" for key, value in winner.assumed.items() if key not in auto_keys]
    if not values:
        return []
    return [f"These values in {CONFIG_FILE} are only the Trainer's defaults. Put yours in: {', '.join(values)}."]


def not_applied(winner: Winner, knob: Knob) -> str:
    """Gives a caution about a knob that the export does not apply, with what the user must do for it."""
    setting = describe({knob.name: winner.best.knobs[knob.name]})
    caution = f"The trials ran with {setting}, which this export does not apply. Set it yourself"
    steps = knob.user_steps(winner.best.knobs, winner.best.ds_config, winner.setup)
    if steps:
        return f"{caution}: {'; '.join(steps)}"
    return f"{caution}. {knob.meaning}"
