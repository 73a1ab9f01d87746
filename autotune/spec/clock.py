"""Times of day, time zones and cron expressions, as people write them."""

import datetime as dt
import re
import zoneinfo
from typing import Any

from autotune.spec.errors import BadInput, suggest

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_CRON_NAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def parse_time_of_day(value: object) -> dt.time:
    match = re.fullmatch(r"(\d{1,2})(?::(\d\d))?(?::(\d\d))?\s*([ap]m)?", str(value).strip().lower())
    try:
        if not match or not (match[2] or match[4]) or (match[4] and not 1 <= int(match[1]) <= 12):
            raise ValueError
        hour = int(match[1]) % 12 + 12 * (match[4] == "pm") if match[4] else int(match[1])
        return dt.time(hour, int(match[2] or 0), int(match[3] or 0))
    except ValueError:
        raise BadInput(f"'{value}' is not a time of day. Write it like \"07:00\", or a duration like 8h.") from None


def parse_zone(value: object) -> str:
    try:
        return zoneinfo.ZoneInfo(str(value).strip()).key
    except (KeyError, ValueError, OSError):
        hint = suggest(value, zoneinfo.available_timezones())
        raise BadInput(
            f"'{value}' is not a time zone. {hint if 'Did' in hint else 'Write it like Europe/Paris.'}"
        ) from None


def zone_of(name: str | None) -> dt.tzinfo:
    import tzlocal

    return zoneinfo.ZoneInfo(name) if name else tzlocal.get_localzone()


def next_time_of_day(after: float, time: dt.time, zone: dt.tzinfo) -> float:
    """In Unix time. One that the clocks skip comes an hour late, and one that they repeat comes the first time."""
    today = dt.datetime.fromtimestamp(after, zone).date()
    moments = (dt.datetime.combine(today + dt.timedelta(days), time, zone).timestamp() for days in range(3))
    return next(moment for moment in moments if moment > after)


def show_moment(moment: float, zone: dt.tzinfo) -> str:
    return dt.datetime.fromtimestamp(moment, zone).strftime("%a %Y-%m-%d %H:%M %Z")


def parse_cron(value: object) -> str:
    text = " ".join(str(value).lower().split())
    try:
        is_ever_due = next_start(text, 0.0, dt.UTC)
    except ValueError as error:
        fix = 'Write minute, hour, day, month and weekday, like "0 22 * * mon-fri"'
        raise BadInput(f"'{value}' is not a cron expression ({error}). {fix}.") from None
    if not is_ever_due:
        raise BadInput(f"'{value}' names a day that never comes. Check its day and month.")
    return text


def next_start(cron: str, after: float, zone: dt.tzinfo) -> float | None:
    """The first start later than `after`. It is found on the wall clock, so a repeated hour starts nothing twice."""
    trigger, wall = _trigger(cron), dt.datetime.fromtimestamp(after, zone).replace(tzinfo=dt.UTC, fold=0)
    while found := trigger.get_next_fire_time(None, wall + dt.timedelta(seconds=1)):
        if (moment := float(found.replace(tzinfo=zone).timestamp())) > after:
            return moment
        wall = found
    return None


def _trigger(cron: str) -> Any:
    from apscheduler.triggers.combining import OrTrigger
    from apscheduler.triggers.cron import CronTrigger

    fields = _CRON_NAMES.get(cron, cron).split()
    if len(fields) != 5:
        raise ValueError(f"it has {len(fields)} fields, not 5")
    minute, hour, day, month, weekday = fields
    shared = {"minute": minute, "hour": hour, "month": month, "timezone": dt.UTC}
    days = {"day": day, "day_of_week": _weekdays(weekday)}
    if day.startswith("*") or weekday.startswith("*"):
        return CronTrigger(**shared, **days)
    return OrTrigger([CronTrigger(**shared, **{name: value}) for name, value in days.items()])  # as cron has it


def _weekdays(field: str) -> str:
    """By name, because cron counts from Sunday and APScheduler from Monday."""
    days: list[int] = []
    for part in field.replace("*", "0-6").split(","):
        span, _, step = part.partition("/")
        ends = [_DAYS.index(end[:3]) if end[:3] in _DAYS else int(end) for end in span.split("-")]
        if len(ends) > 2 or max(ends) > 7:
            raise ValueError(f"'{part}' is not a weekday")
        ends += [6] * bool(step and len(ends) == 1)
        days += range(ends[0], ends[-1] + 1 + 7 * (ends[-1] < ends[0]), int(step or 1))
    return ",".join(_DAYS[day % 7] for day in days)
