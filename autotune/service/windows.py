"""When a scheduled sweep may have the devices."""

from typing import NamedTuple

from autotune.spec import clock
from autotune.spec.sweep import Sweep

_LEAST_SHARE_LEFT = 0.1  # of a window, for a late start to be worth making
_LONGEST_DAY = 25 * 3600.0


class Window(NamedTuple):
    start: float  # Unix time
    end: float


class Due(NamedTuple):
    window: Window | None  # that is open now
    missed: Window | None  # the first of those that closed without a run
    handled: float  # pass it in next time, once `window` has been dealt with


def window_after(sweep: Sweep, moment: float) -> Window:
    """A window ends at the sweep's deadline or at the next start, so two never overlap."""
    assert sweep.cron is not None
    start = clock.next_start(sweep.cron, moment, sweep.zone)
    assert start is not None
    return Window(start, min(sweep.deadline(start), clock.next_start(sweep.cron, start, sweep.zone) or start))


def due(sweep: Sweep, handled: float, now: float) -> Due:
    """Of the windows that start after `handled`. However many were missed, at most one runs."""
    if (first := window_after(sweep, handled)).start > now:
        return Due(None, None, handled)
    latest = first
    moment = max(first.start, now - (sweep.seconds or _LONGEST_DAY))
    while (later := window_after(sweep, moment)).start <= now:
        latest, moment = later, later.start
    is_open = latest.end - now >= _LEAST_SHARE_LEFT * (latest.end - latest.start)
    return Due(latest if is_open else None, None if is_open and latest == first else first, now)
