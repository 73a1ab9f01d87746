"""When a scheduled sweep may have the devices."""

from typing import NamedTuple

from autotune.inputs import clock
from autotune.inputs.sweep import Sweep

_MIN_SHARE_LEFT = 0.1  # of a window, for a late start to be worth making
_LONGEST_DAY = 25 * 3600.0  # when the clocks go back


class Window(NamedTuple):
    """The time in which one scheduled run may have the devices."""

    start: float  # Unix time
    end: float


class Due(NamedTuple):
    """What a schedule has to do now."""

    window: Window | None  # that is open now
    missed: Window | None  # the first of those that closed without a run
    handled: float  # pass it in next time, once `window` has been dealt with


def window_after(sweep: Sweep, moment: float) -> Window:
    """Gives the next window. It ends at the sweep's deadline or at the next start, so two never overlap."""
    assert sweep.cron is not None
    start = clock.next_start(sweep.cron, moment, sweep.zone)
    assert start is not None
    return Window(start, min(sweep.deadline(start), clock.next_start(sweep.cron, start, sweep.zone) or start))


def due(sweep: Sweep, handled: float, now: float) -> Due:
    """Looks at the windows that start after `handled`. However many were missed, at most one runs."""
    first = window_after(sweep, handled)
    if first.start > now:
        return Due(window=None, missed=None, handled=handled)
    latest = _latest_window(sweep, first, now)
    is_open = latest.end - now >= _MIN_SHARE_LEFT * (latest.end - latest.start)
    if not is_open:
        return Due(window=None, missed=first, handled=now)
    return Due(window=latest, missed=None if latest == first else first, handled=now)


def _latest_window(sweep: Sweep, first: Window, now: float) -> Window:
    """Gives the last window that has started. Those that are too old to be open are skipped, however many they are."""
    latest = first
    later = window_after(sweep, max(first.start, now - (sweep.seconds or _LONGEST_DAY)))
    while later.start <= now:
        latest = later
        later = window_after(sweep, latest.start)
    return latest
