"""Time zones by name, and the machine's own whatever TZ holds."""

import datetime as dt
import time

import pytest

from autotune import BadInput
from autotune.inputs import clock

SATURDAY_NOON = dt.datetime(2026, 3, 28, 12, tzinfo=dt.timezone.utc).timestamp()  # Europe's clocks go forward next


@pytest.fixture
def set_tz():
    with pytest.MonkeyPatch.context() as patch:

        def set_to(value):
            patch.setenv("TZ", value)
            time.tzset()

        yield set_to
    time.tzset()


@pytest.mark.parametrize(
    ("tz", "hours_to_seven", "name"),
    [
        ("UTC0", 19, "UTC"),
        ("JST-9", 10, "JST"),
        ("<+0530>-5:30", 13.5, "+0530"),
        ("CET-1CEST,M3.5.0,M10.5.0/3", 17, "CEST"),
        (":Europe/Paris", 17, "CEST"),
        ("", 19, ""),
        ("Europe", 19, ""),
        ("No/Where", 19, ""),
        ("/no/such/file", 19, ""),
    ],
)
def test_the_machines_zone_is_what_tz_says(set_tz, tz, hours_to_seven, name):
    set_tz(tz)
    zone = clock.zone_of(None)
    seven = SATURDAY_NOON + hours_to_seven * 3600
    assert clock.next_time_of_day(SATURDAY_NOON, dt.time(7), zone) == seven
    assert clock.next_start(clock.parse_cron("0 7 * * *"), SATURDAY_NOON, zone) == seven
    assert clock.show_moment(seven, zone).startswith(f"Sun 2026-03-29 07:00 {name}")


def test_a_start_that_the_clocks_skip_comes_an_hour_late_under_a_posix_rule_too(set_tz):
    set_tz("CET-1CEST,M3.5.0,M10.5.0/3")
    start = clock.next_start("30 2 * * *", SATURDAY_NOON, clock.zone_of(None))
    assert clock.show_moment(start, clock.zone_of(None)) == "Sun 2026-03-29 03:30 CEST"


@pytest.mark.parametrize(("typed", "name"), [("utc", "UTC"), ("america/new york", "America/New_York"), ("EST", "EST")])
def test_a_zone_in_any_letter_case(typed, name):
    assert clock.parse_zone(typed) == name


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("PST", "An abbreviation can stand for several zones"),
        ("cest", "An abbreviation can stand for several zones"),
        ("GMT+2", "An offset is counted east by some"),
        ("Europe/Munich", "Write it like Europe/Paris"),
        ("Tokyo", "Did you mean 'Asia/Tokyo'"),
    ],
)
def test_no_hint_leads_to_another_zone(typed, advice):
    with pytest.raises(BadInput, match=f"is not a time zone. {advice}"):
        clock.parse_zone(typed)
