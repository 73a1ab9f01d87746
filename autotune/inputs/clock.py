"""Times of day, time zones and cron expressions, as people write them."""

import datetime as dt
import re
import zoneinfo

from autotune.inputs.cron import trigger_of
from autotune.spec.errors import BadInput, did_you_mean

_TIME_OF_DAY = re.compile(r"(?P<hour>\d{1,2})(?::(?P<minute>\d\d))?(?::(?P<second>\d\d))?\s*(?P<half>[ap]m)?")


def parse_time_of_day(value: object) -> dt.time:
    """Reads a time such as 07:00 or 7am, or raises `BadInput`."""
    try:
        return _time_of_day(str(value).strip().lower())
    except ValueError:
        raise BadInput(f"'{value}' is not a time of day. Write it like \"07:00\", or a duration like 8h.") from None


def _time_of_day(text: str) -> dt.time:
    match = _TIME_OF_DAY.fullmatch(text)
    if not match or not (match["minute"] or match["half"]):  # a bare number may as well be a duration
        raise ValueError(text)
    hour = int(match["hour"])
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour %= 12
    if match["half"] == "pm":
        hour += 12
    return dt.time(hour, int(match["minute"] or 0), int(match["second"] or 0))


def parse_zone(value: object) -> str:
    """Checks the name of a time zone, or raises `BadInput`."""
    try:
        return zoneinfo.ZoneInfo(str(value).strip()).key
    except (KeyError, ValueError, OSError):
        advice = did_you_mean(value, zoneinfo.available_timezones()) or "Write it like Europe/Paris."
        raise BadInput(f"'{value}' is not a time zone. {advice}") from None


def zone_of(name: str | None) -> dt.tzinfo:
    """Gives the named time zone, or this machine's."""
    import tzlocal

    return zoneinfo.ZoneInfo(name) if name else tzlocal.get_localzone()


def next_time_of_day(after: float, time: dt.time, zone: dt.tzinfo) -> float:
    """Gives the Unix time at which the wall clock next shows `time`.

    A time that the clocks skip comes an hour late, and one that they repeat comes the first time.
    """
    day = dt.datetime.fromtimestamp(after, zone).date()
    while True:
        moment = dt.datetime.combine(day, time, zone).timestamp()
        if moment > after:
            return moment
        day += dt.timedelta(days=1)


def show_moment(moment: float, zone: dt.tzinfo) -> str:
    """Writes a Unix time as the wall clock shows it."""
    return dt.datetime.fromtimestamp(moment, zone).strftime("%a %Y-%m-%d %H:%M %Z")


def parse_cron(value: object) -> str:
    """Checks a cron expression, or raises `BadInput`."""
    text = " ".join(str(value).lower().split())
    try:
        first_start = next_start(text, 0.0, dt.timezone.utc)
    except ValueError as error:
        fix = 'Write minute, hour, day, month and weekday, like "0 22 * * mon-fri"'
        raise BadInput(f"'{value}' is not a cron expression ({error}). {fix}.") from None
    if not first_start:
        raise BadInput(f"'{value}' names a day that never comes. Check its day and month.")
    return text


def next_start(cron: str, after: float, zone: dt.tzinfo) -> float | None:
    """Gives the Unix time of the first start later than `after`, or None if there is none."""
    trigger = trigger_of(cron)
    # The trigger sees the wall clock as if it were UTC, so that a repeated hour starts nothing twice.
    wall_time = dt.datetime.fromtimestamp(after, zone).replace(tzinfo=dt.timezone.utc, fold=0)
    while True:
        wall_time = trigger.get_next_fire_time(None, wall_time + dt.timedelta(seconds=1))
        if not wall_time:
            return None
        moment = wall_time.replace(tzinfo=zone).timestamp()
        if moment > after:
            return moment
