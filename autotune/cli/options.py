"""The options that commands share. Values stay text here: a job is checked in one place, wherever it came from."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from autotune.inputs.job import job_keys
from autotune.inputs.job_key import Key

EXIT_STATUS = {"ok": 0, "failed": 1, "nothing_fits": 3, "interrupted": 130}

JobOptions = dict[str, Any]  # those that were given, by their keys in a job file
JobFile = Annotated[str | None, typer.Argument(metavar="[JOB.yaml]", help="A job file. Options win over it.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


def with_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each field of `Job` that names it. They arrive in its `job_options` parameter."""
    keys = {name: key for name, key in job_keys().items() if command.__name__ in key.commands}

    @functools.wraps(command)
    def collecting(**arguments: Any) -> None:
        job_options = {name: arguments.pop(name) for name in keys}
        command(job_options=only_given(job_options), **arguments)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "job_options":
            parameters += [_option_of(name, key, command.__name__) for name, key in keys.items()]
        else:
            parameters.append(parameter)
    # Typer finds a command's options in these two.
    collecting.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collecting.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return collecting


def only_given(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that were not on the command line."""
    return {name: value for name, value in options.items() if value not in (None, [])}


def _option_of(name: str, key: Key, command: str) -> inspect.Parameter:
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(flag, metavar=key.metavar, help=key.help(command), show_default=False)
    annotation: object
    if key.metavar is None:
        annotation = Annotated[bool | None, option]
    elif key.is_repeatable:
        annotation = Annotated[list[str] | None, option]
    else:
        annotation = Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
