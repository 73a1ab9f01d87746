"""What one framework's export consists of, and the pieces of text that they share."""

import json
import shlex
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from autotune.report.export.winner import Winner
from autotune.spec.data import Config

CONFIG_FILE = "ds_config.json"


@dataclass(frozen=True)
class Bundle:
    files: dict[str, str]  # each one's text, by name
    steps: list[str]  # how to use them
    command: str
    cautions: list[str] = field(default_factory=list)  # what the framework cannot express, or the user must supply


def as_json(content: Config) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def as_yaml(content: Config, comment: str) -> str:
    return f"# {comment}\n{yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=1000)}"


def code(*lines: str) -> list[str]:
    return [f"    {line}" for line in lines]


def shell(environment: dict[str, str], words: list[str], import_from: Path | None = None) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    if import_from:
        variables.append(f"PYTHONPATH={shlex.quote(str(import_from))}${{PYTHONPATH:+:$PYTHONPATH}}")
    return " ".join([*variables, shlex.join(words)])


def torchrun_options(winner: Winner) -> list[str]:
    return [f"--nnodes={winner.nodes}"] * (winner.nodes > 1) + [f"--nproc_per_node={winner.setup.ranks_per_node}"]


def stand_ins(winner: Winner, auto_keys: Container[str] = ()) -> list[str]:
    """A caution about the assumed values that the framework does not fill in."""
    values = ", ".join(f"{key}={value}" for key, value in winner.assumed.items() if key not in auto_keys)
    return [f"These values in {CONFIG_FILE} are only the Trainer's defaults. Put yours in: {values}."] * bool(values)
