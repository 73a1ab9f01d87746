"""`autotune schedule`: repeats one sweep, for as long as it is left running."""

import threading
import time
from collections.abc import Callable

from autotune.inputs import clock
from autotune.inputs.sweep import Sweep
from autotune.service.shares import warning_for
from autotune.service.sweep import SweepRun
from autotune.service.windows import due, window_after
from autotune.spec.atomic import write_json
from autotune.spec.data import Data
from autotune.spec.errors import BadInput, explain
from autotune.spec.outcome import FORMAT
from autotune.spec.sweep_summary import SweepSummary, UnixTime
from autotune.store.stored import locked, read_if_stored
from autotune.store.sweep_folder import SweepFolder

# It looks at the clock rather than sleeping until the start, so a suspended machine or a corrected clock is no harm.
_LOOK_SECONDS = 1.0


class ScheduleState(Data):
    """How far a schedule has come. It is stored as schedule.json."""

    format: int = FORMAT
    handled: UnixTime  # windows that start after this are still to come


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
        write_json(state, ScheduleState(handled=handled))

    with locked(folder.path, "schedule", ".schedule.lock"):
        folder.check()  # now, while someone is watching
        stored = read_if_stored(state, ScheduleState)
        handled = stored.handled if stored else time.time()
        save(handled)
        first = window_after(sweep, handled)
        warning = warning_for(sweep, first.end - first.start)
        if warning:
            say(f"Warning: {warning}")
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
