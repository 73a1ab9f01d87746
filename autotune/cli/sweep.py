"""`autotune sweep` and `autotune schedule`."""

import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options

if TYPE_CHECKING:
    from autotune.spec.sweep import Sweep
    from autotune.spec.sweep_summary import SweepSummary
    from autotune.store.sweep_folder import SweepFolder

SweepFile = Annotated[str, typer.Argument(metavar="SWEEP.yaml", help="A sweep file.")]


def sweep(
    context: typer.Context,
    file: SweepFile,
    time: options.Time = None,
    until: options.Until = None,
    out: options.SweepOut = None,
    as_json: options.Json = False,
) -> None:
    """Run several jobs under one deadline. An unfinished sweep resumes."""
    from autotune.service.sweep import SweepRun

    found, folder = _read(context, file)
    summary = SweepRun(found, folder, _stopped_by_signals(), _say).execute()
    if as_json:
        print(summary.model_dump_json(indent=2))
    else:
        _show(summary, folder)
    raise typer.Exit(options.EXIT_STATUS[summary.status])


def schedule(
    context: typer.Context,
    file: SweepFile,
    cron: options.Cron = None,
    timezone: options.Timezone = None,
    out: options.SweepOut = None,
) -> None:
    """Repeat a sweep on its cron expression, until stopped."""
    from autotune.service.schedule import check_cron, keep_schedule

    found, folder = _read(context, file)
    check_cron(found, file)
    keep_schedule(found, folder, _stopped_by_signals(), _say, lambda summary: _show(summary, folder))
    raise typer.Exit(options.EXIT_STATUS["interrupted"])


def _read(context: typer.Context, file: str) -> tuple["Sweep", "SweepFolder"]:
    from autotune.spec.sweep import read_sweep
    from autotune.store.sweep_folder import SweepFolder

    given = {key: value for key, value in options.job_options(context).items() if key != "file"}
    found = read_sweep(file, given)
    return found, SweepFolder(Path(found.out or Path("runs", Path(file).stem)))


def _stopped_by_signals() -> threading.Event:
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
