"""`autotune doctor`."""

from typing import Annotated

import typer

from autotune.cli import options


def doctor(
    as_json: options.Json = False,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The environment that you train in, or its interpreter.")
    ] = None,
) -> None:
    """Report devices, versions, compiler and ops, and run a self-check."""
    from autotune.report.diagnosis import diagnosis_sections
    from autotune.report.terminal import print_answer
    from autotune.tuning.doctor import diagnose

    typer.echo("Running the self-check, which takes about half a minute.", err=True)
    diagnosis = diagnose(python)
    if as_json:
        print(diagnosis.model_dump_json(indent=2))
    else:
        headline = "This machine can run trials" if diagnosis.ok else "The self-check failed"
        print_answer(headline, diagnosis_sections(diagnosis))
    raise typer.Exit(0 if diagnosis.ok else 1)
