"""`autotune report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, a plan or a sweep.")],
) -> None:
    """Write a folder's report.html again, and print its path."""
    from autotune.tuning.rewrite_report import write_report

    print(write_report(folder.expanduser().absolute()))
