"""`autotune export`."""

from typing import Annotated

import typer

from autotune.cli import options

_FRAMEWORKS = (
    "command, for your own command and files. Or deepspeed, trainer, accelerate, lightning, llama-factory or axolotl."
)


def export(
    run: Annotated[str, typer.Argument(metavar="RUN_DIR", help="The folder of a finished run.")],
    framework: Annotated[str, typer.Option("--for", metavar="FRAMEWORK", help=_FRAMEWORKS)],
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to write (default: RUN_DIR/export/FRAMEWORK).")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's answer as the settings of a training framework."""
    from autotune.api.result import load
    from autotune.report.terminal import print_answer

    exported = load(run).export(framework, out)
    if as_json:
        print(exported.model_dump_json(indent=2))
    else:
        print_answer(exported.headline, exported.sections())
