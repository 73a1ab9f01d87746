"""A cron expression as an APScheduler trigger that means what it means to cron."""

import datetime as dt
from typing import Any

from autotune.spec.units import counted

_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_SHORTHANDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def trigger_of(cron: str) -> Any:
    """Makes the trigger, in UTC, or raises `ValueError`."""
    from apscheduler.triggers.combining import OrTrigger
    from apscheduler.triggers.cron import CronTrigger

    fields = _SHORTHANDS.get(cron, cron).split()
    if len(fields) != 5:
        raise ValueError(f"it has {counted(len(fields), 'field')}, not 5")
    minute, hour, day, month, weekday = fields
    shared = {"minute": minute, "hour": hour, "month": month, "timezone": dt.timezone.utc}
    weekday_names = _weekday_names(weekday)
    if day.startswith("*") or weekday.startswith("*"):
        return CronTrigger(**shared, day=day, day_of_week=weekday_names)
    # Where both are restricted, cron starts on the days that match either.
    return OrTrigger([CronTrigger(**shared, day=day), CronTrigger(**shared, day_of_week=weekday_names)])


def _weekday_names(field: str) -> str:
    """Lists the days by name, because cron counts from Sunday and APScheduler from Monday."""
    days: list[int] = []
    for part in field.replace("*", "0-6").split(","):
        days += _weekday_range(part)
    return ",".join(_WEEKDAYS[day % 7] for day in days)


def _weekday_range(part: str) -> range:
    """Reads one part of the field, such as 3, mon-fri or 1/2. Sunday is 0, and also 7."""
    span, _, step = part.partition("/")
    ends = [_weekday_number(end) for end in span.split("-")]
    if len(ends) > 2 or max(ends) > 7:
        raise ValueError(f"'{part}' is not a weekday")
    first, last = ends[0], ends[-1]
    if step and len(ends) == 1:
        last = 6  # it steps on to the end of the week
    if last < first:
        last += 7  # as in sat-mon
    return range(first, last + 1, int(step or 1))


def _weekday_number(word: str) -> int:
    name = word[:3]
    return _WEEKDAYS.index(name) if name in _WEEKDAYS else int(word)
