"""Parses timestamps to epoch time, independently of the host's time zone and locale."""

import re
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from numbers import Integral
from typing import Any
from zoneinfo import ZoneInfo

from dateutil import parser as dateutil

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.settings import DateOrder, InputSettings
from nextclick_streams.mapping.values import Rejected, format_value

AMBIGUOUS = "ambiguous date"
MIXED_ORDERS = "day and month in two orders"
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# From 1990 to 2255 the ranges of the four units are disjoint, so the magnitude determines the unit. Smaller numbers
# are counters, spreadsheet serial dates or truncated lines. Earlier dates come from unset clocks.
EARLIEST_MS = 631_152_000_000
LATEST_MS = 9 * 10**12

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MAX_CHARACTERS = 100
_NUMBER = re.compile(r"[+-]?\d{1,20}(?:[.,]\d{1,20})?|\d\.\d{9,20}[eE]\+?\d\d?", re.ASCII)
_GROUPED = re.compile(r"\d{1,3}([,.' \xa0\u202f])\d{3}(?:\1\d{3}){2,5}", re.ASCII)
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?", re.ASCII)
_YEAR_LAST = re.compile(r"(?<![\d:])(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\b", re.ASCII)
_MINUTES_AND_SECONDS = re.compile(r"(?<=\d):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?!\d)", re.ASCII)
# dateutil follows POSIX and reads GMT+1 as UTC-1. Browsers and users mean UTC+1.
_ZONE_BEFORE_OFFSET = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)|(?<=[+-]\d{4}) (?:UTC|\(.*\))$", re.IGNORECASE)


class TimeParser:
    """Parses one source's timestamps.

    With `infers_order`, the first unambiguous date determines `date_order`. That suits a file, but in a stream
    one sender's date must not change how another's is read.
    """

    def __init__(self, settings: InputSettings, infers_order: bool = True) -> None:
        self._infers_order = infers_order
        self.unit = settings.time_unit
        self.format = settings.time_format
        self.date_order = settings.date_order
        self.earliest_ms = EARLIEST_MS if self.unit == "auto" else 0
        self._is_order_configured = settings.date_order is not None
        try:
            self.zone: tzinfo = UTC if settings.time_zone == "UTC" else ZoneInfo(settings.time_zone)
        except KeyError, ValueError, OSError:
            raise UserError(
                f"input.time_zone: {settings.time_zone!r} is unknown. Use a name such as Europe/Berlin."
            ) from None

    def parse_milliseconds(self, value: Any, latest_ms: int = LATEST_MS) -> int:
        return self.parse_nanoseconds(value, latest_ms) // 10**6

    def parse_nanoseconds(self, value: Any, latest_ms: int = LATEST_MS) -> int:
        try:
            nanoseconds = self._convert_value(value)
        except Rejected:
            raise
        except ValueError, ArithmeticError, re.error:
            hint = (
                f"it does not fit input.time_format {self.format!r}"
                if self.format
                else "write ISO 8601 or epoch time, or set input.time_format"
            )
            raise Rejected(f"{format_value(value)} is not a time; {hint}", "bad timestamp") from None
        if nanoseconds // 10**6 > latest_ms:
            raise build_future_time_error(value)
        if nanoseconds // 10**6 < self.earliest_ms:
            raise Rejected(
                f"the time {format_value(value)} is before {1990 if self.earliest_ms else 1970}; set input.time_unit "
                "for a counter, set input.time_format for 20240131, or export a spreadsheet's days as dates",
                "time too early",
            )
        return nanoseconds

    def describe_value(self, value: Any) -> str:
        """Return a human-readable description of the format and parsed time of `value`."""
        instant = (_EPOCH + timedelta(milliseconds=self.parse_milliseconds(value))).isoformat(
            timespec="milliseconds"
        )
        if not self.format and _NUMBER.fullmatch(text := str(value).strip()):
            kind = f"epoch {self._detect_unit(Decimal(text.replace(',', '.')))}"
        else:
            kind = f"date and time, in {self.zone} unless it names a zone"
        return f"{kind}; {format_value(value)} is {instant}"

    def _detect_unit(self, number: int | Decimal) -> str:
        if self.unit != "auto":
            return self.unit
        for unit, size in NANOSECONDS.items():
            if number * size < LATEST_MS * 10**6:
                return unit
        return "ns"

    def _convert_value(self, value: Any) -> int:
        if isinstance(value, date):
            date_time = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
            return self._convert_datetime(date_time)
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | Integral):
            raise ValueError
        if self.format:
            return self._convert_datetime(datetime.strptime(str(value).strip(), self.format))
        if not isinstance(value, str):
            # Convert a float through `str`, so that 1411978673.195 keeps its last millisecond.
            return self._convert_number(
                Decimal(str(value)) if isinstance(value, float | Decimal) else int(value)
            )
        text = value.strip()
        if _ISO.fullmatch(text):
            return self._convert_datetime(datetime.fromisoformat(text))
        if grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if _NUMBER.fullmatch(text):
            return self._convert_number(Decimal(text.replace(",", ".")))
        return self._convert_datetime(self._parse_text(" ".join(text.split())))

    def _convert_number(self, number: int | Decimal) -> int:
        return int(number * NANOSECONDS[self._detect_unit(number)])

    def _convert_datetime(self, date_time: datetime) -> int:
        return (
            ((date_time if date_time.tzinfo else date_time.replace(tzinfo=self.zone)) - _EPOCH)
            // _MICROSECOND
            * 1000
        )

    def _parse_text(self, text: str) -> datetime:
        if len(text) > _MAX_CHARACTERS:
            raise ValueError
        numeric = _YEAR_LAST.search(text)
        day_first = bool(numeric and self._resolve_date_order(numeric) == "dmy")
        # A dateutil call takes 100 µs, so it is cached per hour, and minutes and seconds are added separately.
        if minutes_match := _MINUTES_AND_SECONDS.search(text):
            hour = _parse_datetime_cached(
                f"{text[: minutes_match.start()]}:00{text[minutes_match.end() :]}", day_first
            )
            return hour + timedelta(
                minutes=int(minutes_match[1]), seconds=float((minutes_match[2] or "0").replace(",", "."))
            )
        return _parse_datetime_cached(text, day_first)

    def _resolve_date_order(self, numeric: re.Match[str]) -> DateOrder:
        first, separator, second, year = int(numeric[1]), numeric[2], int(numeric[3]), numeric[4]
        detected_order: DateOrder | None = None
        if second > 12 >= first:
            detected_order = "mdy"
        elif first > 12 >= second and (len(year) == 4 or self.date_order):  # 24-03-04 may start with its year
            detected_order = "dmy"
        if separator == "." and not self._is_order_configured:
            return detected_order or "dmy"
        if detected_order and not (self._infers_order or self.date_order):
            return detected_order
        self.date_order = self.date_order or detected_order
        if detected_order and detected_order != self.date_order:
            raise Rejected(
                f"{format_value(numeric[0])} is not in the order {self.date_order} of this source; write all dates "
                "alike, and check input.date_order",
                "bad timestamp" if self._is_order_configured else MIXED_ORDERS,
            )
        if self.date_order is None and (first != second or len(year) == 2):
            raise Rejected(
                f"{format_value(numeric[0])} could be day first or month first; set input.date_order to dmy or mdy",
                AMBIGUOUS,
            )
        return self.date_order or "dmy"


def build_future_time_error(value: Any) -> Rejected:
    return Rejected(
        f"the time {format_value(value)} is in the future; "
        "check the sender's clock, input.time_zone and input.time_unit",
        "time in the future",
    )


@lru_cache(2**14)
def _parse_datetime_cached(text: str, day_first: bool) -> datetime:
    text = _ZONE_BEFORE_OFFSET.sub("", text)
    # dateutil takes missing components from `default`. Parsing with two defaults detects an incomplete date.
    first, second = (
        dateutil.parse(text, default=default, dayfirst=day_first, tzinfos=_resolve_zone)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
    )
    if first != second:
        raise ValueError
    return first


def _resolve_zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is None and name:
        raise ValueError  # Abbreviations are ambiguous: IST is used in India, Ireland and Israel.
    return None if offset is None else timezone(timedelta(seconds=offset))
