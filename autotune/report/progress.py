"""What the terminal shows while a run goes on."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autotune.knobs.registry import describe, knobs_for_a_line
from autotune.report.streams import lasting
from autotune.report.summary import describe_record
from autotune.spec.record import Record
from autotune.spec.units import format_duration

_COLOURS = {"ok": "green", "oom": "yellow", "host_oom": "yellow", "slow": "cyan", "interrupted": "dim"}
_PURPOSES = {"search": "", "repeat": "again ", "confirm": "confirming ", "check": "checking "}
_MAX_RESULT_LENGTH = 160  # characters; a failure's reason can be long, and the report has all of it


def error_console(quiet: bool) -> Console:
    """Gives a console that writes plain text to standard error, and outlives that stream's reader."""
    stream = lasting(sys.stderr) if sys.stderr else None  # Python has none if it was closed from the start
    return Console(file=stream, stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True)


class Progress:
    """Prints a line per trial on standard error, and under them a line that says how far the run is."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = error_console(quiet)
        self._best_speed = 0.0
        self._live = Live(console=self._console, transient=True, auto_refresh=False)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Keeps the line that says how far the run is at the bottom of a terminal."""
        if self._console.is_terminal:
            with self._live:
                yield
        else:
            yield

    def say(self, text: str) -> None:
        """Prints a line."""
        self._console.print(text)

    def resume(self, records: list[Record]) -> None:
        """Takes the best speed so far from a run's earlier trials."""
        self._best_speed = max((record.speed for record in records if record.purpose == "search"), default=0)

    def trial(self, record: Record, may_win: bool, seconds_left: float | None) -> None:
        """Prints a trial's line."""
        if not record.launched and record.out_of_memory:
            return  # there can be dozens, and the answer counts them
        if may_win and record.purpose == "search":
            self._best_speed = max(self._best_speed, record.speed)
        knobs = describe(knobs_for_a_line(record.knobs))
        result = describe_record(record)[:_MAX_RESULT_LENGTH]
        line = Text.assemble(
            f"{record.number:>4} ",
            (f"{record.status:<8}", _COLOURS.get(record.status, "red")),
            f" {_PURPOSES[record.purpose]}{knobs}: {result}",
        )
        standing = self._standing(seconds_left)
        if self._console.is_terminal:
            self._live.update(Text(standing, "bold"), refresh=True)
        else:
            line.append(f" [{standing}]")
        self._console.print(line)

    def _standing(self, seconds_left: float | None) -> str:
        text = f"best {self._best_speed:,.0f} tokens/s" if self._best_speed else "nothing has trained yet"
        if seconds_left is not None:
            text += f", about {format_duration(max(0, seconds_left))} left"
        return text
