"""What the terminal shows while a run goes on."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autotune.report.summary import describe_record
from autotune.spec.data import Candidate
from autotune.spec.knobs import MAIN_KNOBS, describe
from autotune.spec.record import Record
from autotune.spec.units import format_duration

_COLOURS = {"ok": "green", "oom": "yellow", "host_oom": "yellow", "slow": "cyan", "interrupted": "dim"}
_PURPOSES = {"search": "", "confirm": "confirming ", "check": "checking "}


class Progress:
    """A line per trial on standard error, and under them a line that says how far the run is."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._best = 0.0
        self._live = Live(console=self._console, transient=True, auto_refresh=False)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self._live if self._console.is_terminal else contextlib.nullcontext():
            yield

    def say(self, text: str) -> None:
        self._console.print(text)

    def resume(self, records: list[Record]) -> None:
        self._best = max((record.tokens_per_s or 0 for record in records if record.purpose == "search"), default=0)

    def trial(self, record: Record, may_win: bool, seconds_left: float | None) -> None:
        if not record.launched and record.out_of_memory:
            return  # there can be dozens, and the answer counts them
        if may_win and record.purpose == "search":
            self._best = max(self._best, record.tokens_per_s or 0)
        standing = [f"best {self._best:,.0f} tokens/s" if self._best else "nothing has trained yet"]
        if seconds_left is not None:
            standing.append(f"about {format_duration(max(0, seconds_left))} left")
        line = Text.assemble(
            f"{record.number:>4} ",
            (f"{record.status:<8}", _COLOURS.get(record.status, "red")),
            f" {_PURPOSES[record.purpose]}{describe(_main(record.knobs))}: {describe_record(record)[:160]}",
        )
        if self._console.is_terminal:
            self._live.update(Text(", ".join(standing), "bold"), refresh=True)
        else:
            line.append(f" [{', '.join(standing)}]")
        self._console.print(line)


def _main(knobs: Candidate) -> Candidate:
    switched_on = [
        name for name in knobs if name.startswith(("offload", "compile")) and knobs[name] not in ("none", False)
    ]
    return {name: knobs[name] for name in (*MAIN_KNOBS, *switched_on)}
