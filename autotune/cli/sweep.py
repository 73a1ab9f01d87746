"""`autotune sweep` and `autotune schedule`."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autotune.cli import options

if TYPE_CHECKING:
    from autotune.inputs.sweep import Sweep
    from autotune.spec.sweep_summary import SweepSummary
    from autotune.store.sweep_folder import SweepFolder


SweepFile = Annotated[str, typer.Argument(metavar="SWEEP.yaml", help="A sweep file.")]
Until = Annotated[str | None, typer.Option(metavar="HH:MM", help="Deadline for everything, as a time of day.")]
Cron = Annotated[str | None, typer.Option(metavar="EXPRESSION", help='When to start, like "0 22 * * mon-fri".')]
Timezone = Annotated[str | None, typer.Option(metavar="ZONE", help="Like Europe/Paris (default: this machine's).")]
Out = Annotated[
    str | None, typer.Option(metavar="DIR", help="The sweep's folder (default: runs/ and the file's name).")
]


@options.with_job_options
def sweep(
    file: SweepFile,
    *,
    job_options: options.JobOptions,
    until: Until = None,
    out: Out = None,
    as_json: options.Json = False,
) -> None:
    """Run several jobs under one deadline. An unfinished sweep resumes."""
    asked_at = time.time()
    from autotune.service.stopping import stopped_by_signals
    from autotune.service.sweep import SweepRun

    found, folder = _read(file, job_options | {"until": until, "out": out})
    with stopped_by_signals() as stop:
        summary = SweepRun(found, folder, stop, _say).execute(asked_at=asked_at)
    if as_json:
        print(summary.model_dump_json(indent=2))
    else:
        _show(summary, folder)
    raise typer.Exit(options.EXIT_STATUS[summary.status])


def schedule(file: SweepFile, cron: Cron = None, timezone: Timezone = None, out: Out = None) -> None:
    """Repeat a sweep on its cron expression, until stopped."""
    from autotune.service.schedule import check_cron, keep_schedule
    from autotune.service.stopping import stopped_by_signals

    found, folder = _read(file, {"cron": cron, "timezone": timezone, "out": out})
    check_cron(found, file)
    with stopped_by_signals() as stop:
        keep_schedule(found, folder, stop, _say, lambda summary: _show(summary, folder))
    raise typer.Exit(options.EXIT_STATUS["interrupted"])


def _read(file: str, keys: dict[str, Any]) -> tuple["Sweep", "SweepFolder"]:
    from autotune.inputs.job import parse_job
    from autotune.inputs.sweep import read_sweep
    from autotune.inputs.waiting import GaveUp, read_within
    from autotune.spec.errors import RunFailed
    from autotune.store.sweep_folder import SweepFolder

    seconds = parse_job({"time": keys.get("time")}).time or math.inf
    try:
        found = read_within(seconds, lambda: read_sweep(file, options.only_given(keys)))
    except GaveUp:
        raise RunFailed(f"{file}: the time was up while it was being read. Check it and its job files.") from None
    return found, SweepFolder(Path(found.out or Path("runs", Path(file).stem)))


def _say(text: str) -> None:
    typer.echo(text, err=True)


def _show(summary: "SweepSummary", folder: "SweepFolder") -> None:
    from autotune.report.summary import Section
    from autotune.report.sweep import sweep_headline, sweep_sections
    from autotune.report.terminal import print_answer

    files = Section("Files", [str(folder.path / name) for name in ("report.html", "summary.csv", "summary.json")])
    print_answer(sweep_headline(summary), [*sweep_sections(summary, folder.path), files])
