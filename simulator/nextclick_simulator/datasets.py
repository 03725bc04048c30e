"""Presets that synthesize a time of day for public datasets that have only dates, and readers that apply them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from nextclick_streams import readers
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.times import AMBIGUOUS, TimeParser
from nextclick_streams.mapping.values import Rejected, format_value, normalize_name
from nextclick_streams.readers.columnar import map_distinct_values
from nextclick_streams.readers.delimited import LINE
from nextclick_streams.readers.tables import InputTable

_DEFAULTS = InputSettings()
_START_WITHIN_MS = 22 * 3_600_000
_UCI_STEP_MS = 30_000
_TMALL_YEAR = 2014
# Labels of UCI's 1-based codes.
_UCI_NAMES = {
    "page 1 (main category)": "trousers,skirts,blouses,sale",
    "colour": "beige,black,blue,brown,burgundy,gray,green,navy blue,many colours,olive,pink,red,violet,white",
}


class _DatasetColumns:
    def __init__(self, name: str, frame: pl.DataFrame, parser: TimeParser) -> None:
        self._name, self._frame, self._parser = name, frame, parser
        self._names = {normalize_name(name): name for name in frame.columns}

    def get_text(self, name: str) -> pl.Series:
        return self._frame[self._names[normalize_name(name)]].cast(pl.String)

    def decode_labels(self, code_names: Mapping[str, str]) -> Iterator[pl.Series]:
        for column, names in code_names.items():
            if normalize_name(column) in self._names:
                yield self.get_text(column).replace(
                    {str(n): name for n, name in enumerate(names.split(","), 1)}
                )

    def parse_integers(self, name: str) -> pl.Series:
        return self.get_text(name).cast(pl.UInt32, strict=False).cast(pl.Int64)

    def parse_dates(self, name: str) -> pl.Series:
        return map_distinct_values(self.get_text(name), self._parse_date, pl.Int64)

    def _parse_date(self, text: str) -> int:
        try:
            return self._parser.parse_milliseconds(text)
        except Rejected as error:
            if error.cause == AMBIGUOUS:
                raise UserError(f"{self._name}: {error.reason}.") from None
            raise

    def compute_start_offsets(self, name: str) -> pl.Series:
        """Return start offsets within the day by Fibonacci hashing of column `name`, independent of row order."""
        return (self.parse_integers(name).fill_null(0) * 1_327_217_885 % 2**31) * _START_WITHIN_MS // 2**31


class SyntheticTimePreset(NamedTuple):
    required_columns: tuple[str, ...]
    output_columns: tuple[str, ...]
    synthesize: Callable[[_DatasetColumns], tuple[pl.Expr, ...]]
    note: str
    # Whether a click's timestamp depends on other rows, which may be anywhere in the file.
    needs_all_rows: bool = False
    # Column -> comma-separated labels of its codes.
    code_names: Mapping[str, str] = {}

    def has_required_columns(self, names: Iterable[str]) -> bool:
        return set(map(normalize_name, names)).issuperset(map(normalize_name, self.required_columns))

    def transform_frames(
        self, table: InputTable, frames: Iterable[pl.DataFrame], parser: TimeParser
    ) -> Iterator[pl.DataFrame]:
        if self.needs_all_rows and (frames := list(frames)):
            frames = [pl.concat(frames)]
        for frame in filter(len, frames):
            columns = _DatasetColumns(table.name, frame, parser)
            frame = frame.with_columns(
                **dict(zip(self.output_columns, self.synthesize(columns), strict=True))
            )
            frame = frame.with_columns(columns.decode_labels(self.code_names))
            texts = {name: columns.get_text(name) for name in self.required_columns}
            for row in frame["timestamp"].is_null().arg_true():
                values = ", ".join(f"{name} {format_value(text[row])}" for name, text in texts.items())
                reason = f"{values} give no time; read the file as it was published"
                table.reject_unparsed_row(frame[LINE][row], Rejected(reason, "bad timestamp"))
            yield frame.drop_nulls("timestamp")


def _compute_midnight_ms(*year_month_day: pl.Series | int) -> pl.Expr:
    date = pl.concat_str(map(pl.lit, year_month_day), separator="-")
    return date.str.to_date("%Y-%m-%d", strict=False).dt.epoch("ms")


def _synthesize_diginetica_columns(columns: _DatasetColumns) -> tuple[pl.Expr, ...]:
    # `timeframe` keeps increasing past midnight while `eventdate` changes.
    days = pl.DataFrame({"day": columns.parse_dates("eventdate"), "session": columns.get_text("session_id")})
    day = pl.lit(days.select(pl.col("day").min().over("session")).to_series())
    return (day + columns.compute_start_offsets("session_id") + columns.parse_integers("timeframe"),)


def _synthesize_uci_columns(columns: _DatasetColumns) -> tuple[pl.Expr, ...]:
    day = _compute_midnight_ms(*map(columns.parse_integers, ("year", "month", "day")))
    return (
        day
        + columns.compute_start_offsets("session_id")
        + (columns.parse_integers("order") - 1) * _UCI_STEP_MS,
    )


def _synthesize_tmall_columns(columns: _DatasetColumns) -> tuple[pl.Expr, ...]:
    month_day = columns.parse_integers("time_stamp")
    day = _compute_midnight_ms(_TMALL_YEAR, month_day // 100, month_day % 100)
    session = pl.concat_str(pl.lit(columns.get_text("user_id")), pl.lit(month_day), separator="-")
    return day + columns.compute_start_offsets("user_id"), session


DATASET_PRESETS = {
    "diginetica": SyntheticTimePreset(
        ("session_id", "timeframe", "eventdate"),
        ("timestamp",),
        _synthesize_diginetica_columns,
        "Diginetica has no time of day: each session's start is invented. Dates and gaps are real.",
        needs_all_rows=True,
    ),
    "uci": SyntheticTimePreset(
        ("year", "month", "day", "order", "session_id"),
        ("timestamp",),
        _synthesize_uci_columns,
        "UCI has no time of day: each session's start is invented, with 30 s between clicks. Dates are real.",
        code_names=_UCI_NAMES,
    ),
    "tmall": SyntheticTimePreset(
        ("user_id", "time_stamp", "action_type"),
        ("timestamp", "session_id"),
        _synthesize_tmall_columns,
        f"Tmall has only month and day: the year {_TMALL_YEAR} and the time of day are invented. "
        "A session is one user's day, in the file's order.",
    ),
}


def read_inputs(
    paths: Sequence[Path], items: Path | None, settings: InputSettings = _DEFAULTS
) -> tuple[readers.ClickSource, list[CatalogEntry]]:
    return readers.read_inputs(paths, items, settings, DATASET_PRESETS)


def read_clicks(paths: Sequence[Path], settings: InputSettings = _DEFAULTS) -> readers.ClickSource:
    return readers.read_clicks(paths, settings, DATASET_PRESETS)


def read_clicks_from_frame(frame: Any, settings: InputSettings = _DEFAULTS) -> list[Click]:
    return readers.read_clicks_from_frame(frame, settings, DATASET_PRESETS)
