import time
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.times import EARLIEST_MS, TimeParser
from nextclick_streams.mapping.values import Rejected

INSTANT = 1_700_000_000_000
NOW = 1_800_000_000_000


def parse_time(value, **options):
    return TimeParser(InputSettings(**options)).parse_milliseconds(value, NOW)


@pytest.fixture(params=["UTC", "Asia/Tokyo"])
def set_host_time_zone(request, monkeypatch):
    monkeypatch.setenv("TZ", request.param)
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_all_formats_parse_identically_in_any_host_time_zone(set_host_time_zone):
    values = [
        *(1700000000, "1700000000000", 1700000000000000, 1700000000000000000, 1700000000.0, "1700000000,0"),
        *("1,700,000,000,000", "1.700000000000E+12", "2023-11-14T22:13:20Z", "2023-11-14 22:13:20 UTC"),
        *("2023-11-15T03:43:20.000+0530", "2023-11-14T17:13:20-05:00", "2023-11-14 22:13:20+00"),
        *("2023-11-14 22:13:20", "2023/11/14 22:13:20", "14.11.2023 22:13:20", "11/14/2023 10:13:20 PM"),
        *("14 Nov 2023 22:13:20", "November 14, 2023, 10:13:20 pm", "Tue, 14 Nov 2023 22:13:20 GMT"),
        *("Tue Nov 14 2023 23:13:20 GMT+0100 (CET)", "14-Nov-23 22:13:20", "2023-11-14 22:13:20 +0000 UTC"),
        *("20231114T221320Z", "2023-11-14 23:13:20 +0100", datetime(2023, 11, 14, 22, 13, 20)),
    ]
    assert {value: parse_time(value) for value in values} == dict.fromkeys(values, INSTANT)


def test_ambiguous_date_error_names_date_order_setting():
    with pytest.raises(Rejected, match=r"input\.date_order"):
        parse_time("03/04/2024")
    assert parse_time("03/04/2024", date_order="dmy") == parse_time(date(2024, 4, 3))
    assert parse_time("03/04/2024", date_order="mdy") == parse_time(date(2024, 3, 4))
    assert parse_time("03/04/2024", time_format="%d/%m/%Y") == parse_time(date(2024, 4, 3))


def test_date_order_is_fixed_per_source():
    parser = TimeParser(InputSettings())
    assert parser.parse_milliseconds("13/01/2024") == parse_time(date(2024, 1, 13))
    assert parser.parse_milliseconds("02/01/2024") == parse_time(date(2024, 1, 2))
    assert parser.parse_milliseconds("2024/01/02") == parse_time(date(2024, 1, 2))
    with pytest.raises(Rejected, match="not in the order dmy"):
        parser.parse_milliseconds("01/13/2024")


def test_two_digit_year_requires_date_order():
    with pytest.raises(Rejected, match=r"input\.date_order"):
        parse_time("24-03-04")


def test_time_zone_applies_only_to_naive_times():
    assert parse_time("2023-11-14 23:13:20", time_zone="Europe/Berlin") == INSTANT
    assert parse_time("2023-11-14T22:13:20Z", time_zone="Europe/Berlin") == INSTANT
    assert parse_time(INSTANT, time_zone="Europe/Berlin") == INSTANT
    with pytest.raises(UserError, match=r"input\.time_zone"):
        parse_time(INSTANT, time_zone="Europe/Atlantis")


def test_fractional_seconds_keep_millisecond_precision():
    assert parse_time(1411978673.195) == parse_time("1411978673.195") == 1411978673195


def test_small_number_is_parsed_with_explicit_time_unit():
    assert parse_time(5, time_unit="s") == 5000
    assert parse_time(5, time_unit="ms") == 5


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("2099-01-01T00:00:00Z", "time in the future"),
        (20231114221320, "time too early"),
        (5, "time too early"),
        (45244.93, "time too early"),
        (170000000000, "time too early"),
        ("1970-01-01", "time too early"),
        ("1.7E+12", "bad timestamp"),
        ("Nov 2023", "bad timestamp"),
        ("22:13:20", "bad timestamp"),
        ("2023-02-30", "bad timestamp"),
        ("2023-11-14 22:13:20 IST", "bad timestamp"),
        ("2023-11-14 13:00 pm", "bad timestamp"),
        (True, "bad timestamp"),
        (float("nan"), "bad timestamp"),
        ([INSTANT], "bad timestamp"),
    ],
)
def test_invalid_time_is_rejected_with_cause(value, cause):
    with pytest.raises(Rejected) as caught:
        parse_time(value)
    assert caught.value.cause == cause


@given(st.integers(EARLIEST_MS, NOW), st.integers(-12 * 60, 14 * 60))
def test_timestamp_round_trips_in_every_unit_and_offset(milliseconds, offset):
    date_time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)
    values = [date_time.astimezone(timezone(timedelta(minutes=offset))).isoformat(), milliseconds / 1000]
    values += [milliseconds * factor for factor in (1, 10**3, 10**6)]
    assert set(map(parse_time, values)) == {milliseconds}


@settings(max_examples=300)
@given(
    st.text("0123456789-/:.,+ TZepm", max_size=30) | st.text() | st.floats() | st.integers() | st.decimals()
)
def test_arbitrary_value_parses_in_range_or_is_rejected(value):
    try:
        assert EARLIEST_MS <= parse_time(value) <= NOW
    except Rejected as error:
        assert error.reason.isprintable()
