"""The commands, and their exit statuses. Each imports what it needs only when it runs, so `--help` is quick."""

import signal
import sys

import typer

from autotune.cli import doctor, estimate, export, plan, report, run, serve, sweep
from autotune.cli.own_command import TakesOwnCommand
from autotune.report.streams import make_standard_streams_last
from autotune.spec.errors import BadInput, RunFailed, explain
from autotune.spec.signals import stop_signals

app = typer.Typer(
    help="Find the fastest DeepSpeed config that fits your memory.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.lower().replace("_", "-"),  # --seq_len, as the Trainer spells it
    },
)
app.command(cls=TakesOwnCommand)(run.run)
app.command(cls=TakesOwnCommand)(estimate.estimate)
app.command(cls=TakesOwnCommand)(plan.plan)
app.command()(export.export)
app.command()(report.report)
app.command()(sweep.sweep)
app.command()(sweep.schedule)
app.command()(serve.serve)
app.command()(doctor.doctor)


def main() -> None:
    """Runs the command line. An error that the user can act on is printed without a traceback."""
    make_standard_streams_last()
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="autotune")
    except (BadInput, RunFailed, OSError) as error:
        print(f"Error: {explain(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
