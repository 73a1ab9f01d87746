"""Times of day, time zones and cron expressions, as people write them."""

import contextlib
import datetime as dt
import os
import re
import zoneinfo

from autotune.inputs.cron import trigger_of
from autotune.spec.errors import BadInput, nearest_word, plain_word

_TIME_OF_DAY = re.compile(r"(?P<hour>\d{1,2})(?::(?P<minute>\d\d))?(?::(?P<second>\d\d))?\s*(?P<half>[ap]m)?")
_ABBREVIATION = re.compile(r"[a-z]{1,4}t")  # such as PST and CEST
_OFFSET = re.compile(r"(utc|gmt)?\s*[-+]\s*\d[\d:]*")

Zone = dt.tzinfo | None  # None is this machine's zone, as it is for `datetime`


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
    """Reads the name of a time zone in any letter case, or raises `BadInput`."""
    text = str(value).strip()
    with contextlib.suppress(KeyError, ValueError, OSError):
        return zoneinfo.ZoneInfo(text).key
    names = sorted(zoneinfo.available_timezones())
    for name in names:
        if name.lower() == text.lower().replace(" ", "_"):
            return name
    raise BadInput(f"'{value}' is not a time zone. {_zone_advice(text.lower(), names)}")


def _zone_advice(text: str, names: list[str]) -> str:
    """Hints only at the city that was typed, because a zone with a similar name has another time."""
    fix = "Write your region and its city, in the form Europe/Paris"
    if _ABBREVIATION.fullmatch(text):
        return f"An abbreviation can stand for several zones, and holds for only a part of the year. {fix}."
    if _OFFSET.fullmatch(text):
        return f"An offset is counted east by some programs and west by others, and has no summer time. {fix}."
    by_city = {name.rpartition("/")[2]: name for name in names if "/" in name and not name.startswith("Etc/")}
    city = nearest_word(plain_word(text.rpartition("/")[2]), by_city)
    return f"Did you mean '{by_city[city]}'?" if city else "Write it like Europe/Paris."


def zone_of(name: str | None) -> Zone:
    """Gives the named time zone, or this machine's."""
    if name:
        return zoneinfo.ZoneInfo(name)
    try:
        # A slim container has no table of zones for the C library, and Python brings its own.
        return zoneinfo.ZoneInfo(os.environ["TZ"].removeprefix(":"))
    except (KeyError, ValueError, OSError):
        return None  # the C library reads every other TZ, such as UTC0, and takes a broken one for UTC


def next_time_of_day(after: float, time: dt.time, zone: Zone) -> float:
    """Gives the Unix time at which the wall clock next shows `time`.

    A time that the clocks skip comes an hour late, and one that they repeat comes the first time.
    """
    day = dt.datetime.fromtimestamp(after, zone).date()
    while True:
        moment = dt.datetime.combine(day, time, zone).timestamp()
        if moment > after:
            return moment
        day += dt.timedelta(days=1)


def show_moment(moment: float, zone: Zone) -> str:
    """Writes a Unix time as the wall clock shows it."""
    return dt.datetime.fromtimestamp(moment, dt.timezone.utc).astimezone(zone).strftime("%a %Y-%m-%d %H:%M %Z")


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


def next_start(cron: str, after: float, zone: Zone) -> float | None:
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
