"""`autotune schedule`: repeats one sweep, for as long as it is left running."""

import threading
import time
from collections.abc import Callable

from autotune.inputs import clock
from autotune.inputs.sweep import Sweep
from autotune.service.sweep import SweepRun
from autotune.service.windows import due, window_after
from autotune.spec.atomic import write_json
from autotune.spec.errors import BadInput, explain
from autotune.spec.outcome import FORMAT
from autotune.spec.sweep_summary import SweepSummary
from autotune.store.stored import locked, read_stored_json
from autotune.store.sweep_folder import SweepFolder

# It looks at the clock rather than sleeping until the start, so a suspended machine or a corrected clock is no harm.
_LOOK_SECONDS = 1.0


def check_cron(sweep: Sweep, source: str) -> None:
    """Refuses to schedule a sweep that does not say when."""
    if not sweep.cron:
        raise BadInput(f'{source}: cron: is missing. Say when to start, like `cron: "0 22 * * mon-fri"`.')


def keep_schedule(
    sweep: Sweep,
    folder: SweepFolder,
    stop: threading.Event,
    say: Callable[[str], None],
    show: Callable[[SweepSummary], None],
) -> None:
    """Runs the sweep in each of its windows, until `stop` is set."""
    state = folder.path / "schedule.json"
    announced = None

    def save(handled: float) -> None:
        write_json(state, {"format": FORMAT, "handled": handled})

    with locked(folder.path, "schedule", ".schedule.lock"):
        handled = float(read_stored_json(state)["handled"]) if state.exists() else time.time()
        save(handled)
        while not stop.is_set():
            found = due(sweep, handled, time.time())
            if found.missed:
                say(f"The start of {clock.show_moment(found.missed.start, sweep.zone)} was missed, and is not made up.")
            try:
                if found.window:
                    show(SweepRun(sweep, folder, stop, say).execute(found.window.end))
                if found.handled != handled and not stop.is_set():  # a stopped or killed run goes on at a restart
                    save(found.handled)
            except (BadInput, OSError) as error:
                say(f"This start is skipped: {explain(error)}")
            handled = found.handled
            upcoming = window_after(sweep, handled)
            if upcoming != announced and not stop.is_set():
                start, end = (clock.show_moment(moment, sweep.zone) for moment in upcoming)
                say(f"The next run is from {start} until {end}.")
                announced = upcoming
            stop.wait(_LOOK_SECONDS)
