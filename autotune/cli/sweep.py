"""`autotune sweep` and `autotune schedule`."""

import signal
import threading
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
    from autotune.service.sweep import SweepRun

    found, folder = _read(file, job_options | {"until": until, "out": out})
    summary = SweepRun(found, folder, _stopped_by_signals(), _say).execute()
    if as_json:
        print(summary.model_dump_json(indent=2))
    else:
        _show(summary, folder)
    raise typer.Exit(options.EXIT_STATUS[summary.status])


def schedule(file: SweepFile, cron: Cron = None, timezone: Timezone = None, out: Out = None) -> None:
    """Repeat a sweep on its cron expression, until stopped."""
    from autotune.service.schedule import check_cron, keep_schedule

    found, folder = _read(file, {"cron": cron, "timezone": timezone, "out": out})
    check_cron(found, file)
    keep_schedule(found, folder, _stopped_by_signals(), _say, lambda summary: _show(summary, folder))
    raise typer.Exit(options.EXIT_STATUS["interrupted"])


def _read(file: str, keys: dict[str, Any]) -> tuple["Sweep", "SweepFolder"]:
    from autotune.inputs.sweep import read_sweep
    from autotune.store.sweep_folder import SweepFolder

    found = read_sweep(file, options.only_given(keys))
    return found, SweepFolder(Path(found.out or Path("runs", Path(file).stem)))


def _stopped_by_signals() -> threading.Event:
    """Gives an event that Ctrl-C and SIGTERM set."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # From a thread, because the signal may come while this one holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


def _say(text: str) -> None:
    typer.echo(text, err=True)


def _show(summary: "SweepSummary", folder: "SweepFolder") -> None:
    from autotune.report.summary import Section
    from autotune.report.sweep import sweep_headline, sweep_sections
    from autotune.report.terminal import print_answer

    files = Section("Files", [str(folder.path / name) for name in ("report.html", "summary.csv", "summary.json")])
    print_answer(sweep_headline(summary), [*sweep_sections(summary), files])
