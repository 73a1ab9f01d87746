"""`autotune doctor`."""

import functools
from typing import Annotated

import typer

from autotune.cli import options


def doctor(
    as_json: options.Json = False,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The environment that you train in, or its interpreter.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Check an existing Ray cluster in place of this machine.")
    ] = None,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="Ranks of its trials (default: every GPU).")] = None,
) -> None:
    """Report devices, versions, compiler and ops, and run a self-check."""
    from autotune.report.diagnosis import diagnosis_headline, diagnosis_sections
    from autotune.report.terminal import print_answer
    from autotune.tuning.doctor import diagnose

    say = functools.partial(typer.echo, err=True)
    say("Running the self-check.")
    diagnosis = diagnose(options.only_given({"python": python, "ray_address": ray_address, "gpus": gpus}), say)
    if as_json:
        print(diagnosis.model_dump_json(indent=2))
    else:
        print_answer(diagnosis_headline(diagnosis), diagnosis_sections(diagnosis))
    raise typer.Exit(0 if diagnosis.ok else 1)
