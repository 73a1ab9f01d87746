"""What the terminal shows while a plan goes on."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rich.live import Live
from rich.text import Text

from autotune.report.progress import error_console
from autotune.spec.plan_progress import PlanProgress
from autotune.spec.setup import Setup
from autotune.spec.units import counted, format_duration, format_rounded

_SECONDS_A_TICK = 0.25
# A log's lines come less often as the plan goes on, so that a long one does not fill it.
_SHORTEST_PAUSE = 10.0
_LONGEST_PAUSE = 60.0
_PAUSE_OVER_ELAPSED = 0.25


class PlanProgressLine:
    """Says on standard error how far a plan is: in one live line on a terminal, and now and then in a log.

    Its methods only note what has happened, so any thread may call them. A thread of its own does the writing, and
    goes on through a long dry run.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._console = error_console(quiet)
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._next_line_at = 0.0  # in seconds since the start
        self._subject = "Planning"
        self._activity = "loading torch and the model's config"
        self._dry_runs = 0
        self._tokens_per_update = 0
        self._best_speed: float | None = None

    @property
    def has_a_best(self) -> bool:
        """Whether the current GPU has a config that should fit."""
        return self._best_speed is not None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Shows the progress while the block runs."""
        if self._console.is_interactive:
            live = Live(
                console=self._console,
                get_renderable=lambda: Text(self._line(), "bold", no_wrap=False, overflow="fold"),
                refresh_per_second=1 / _SECONDS_A_TICK,
                transient=True,
                redirect_stdout=False,
            )
            with live:
                yield
        else:
            with self._logged():
                yield

    def turn_to(self, gpu: str, number: int, count: int) -> None:
        """Starts afresh for the next GPU of a comparison."""
        with self._lock:
            self._subject = f"Planning for {gpu} ({number} of {count})"
            self._activity, self._dry_runs, self._best_speed = "starting", 0, None
        if not self._console.is_interactive:
            self._log()

    def doing(self, activity: str) -> None:
        """Names what the plan does now."""
        self._activity = activity

    def search(self, setup: Setup) -> None:
        """Notes that the search begins, and with which job."""
        self._tokens_per_update = setup.tokens_per_update
        self.doing("searching")

    def report(self, progress: PlanProgress) -> None:
        """Notes how far the search has come."""
        with self._lock:
            self._activity = progress.activity
            self._dry_runs = max(self._dry_runs, progress.dry_runs)  # threads may report out of turn
            if progress.best:
                self._best_speed = self._tokens_per_update / progress.best.step_seconds

    @contextlib.contextmanager
    def _logged(self) -> Iterator[None]:
        is_done = threading.Event()

        def keep_logging() -> None:
            while not is_done.wait(_SECONDS_A_TICK):
                if self._elapsed() >= self._next_line_at:
                    self._log()

        self._log()
        logger = threading.Thread(target=keep_logging, daemon=True)
        logger.start()
        try:
            yield
        finally:
            is_done.set()
            logger.join()

    def _log(self) -> None:
        elapsed = self._elapsed()
        self._next_line_at = elapsed + min(max(_SHORTEST_PAUSE, _PAUSE_OVER_ELAPSED * elapsed), _LONGEST_PAUSE)
        self._console.print(self._line())

    def _line(self) -> str:
        with self._lock:
            parts = [self._activity]
            if self._dry_runs:
                parts.append(counted(self._dry_runs, "dry run"))
            if self._best_speed:
                parts.append(f"best about {format_rounded(self._best_speed, 2)} tokens/s")
            return f"[{format_duration(self._elapsed())}] {self._subject}: {', '.join(parts)}"

    def _elapsed(self) -> float:
        return time.monotonic() - self._started
