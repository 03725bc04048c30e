"""Reads tables of clicks through the field mapping."""

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Protocol

import msgspec
import polars as pl

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.click_fields import LABELS, TIME, combine_date_time
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.money import AMOUNT_FIELDS
from nextclick_streams.mapping.names import list_paths
from nextclick_streams.mapping.paths import get_first_value
from nextclick_streams.mapping.presets import apply_preset, detect_format
from nextclick_streams.mapping.settings import DateOrder, InputSettings
from nextclick_streams.mapping.times import AMBIGUOUS, MIXED_ORDERS, TimeParser
from nextclick_streams.mapping.values import normalize_name
from nextclick_streams.readers import columnar
from nextclick_streams.readers.decimal_marks import infer_table_decimal_mark
from nextclick_streams.readers.delimited import LINE
from nextclick_streams.readers.orders import fill_order_fields, number_repeated_lines
from nextclick_streams.readers.source import SCHEMA, SUBMILLISECOND
from nextclick_streams.readers.tables import InputTable, iter_frame_rows

_EVENTS_PER_FRAME = 20_000
# A recent export in local time can be up to 14 hours ahead of UTC, which is harmless in a sorted file.
_MAX_UTC_OFFSET_MS = 14 * 3_600_000


class AmbiguousDateError(UserError):
    """The day and month order is unknown. Rejecting such rows would silently drop days 1 to 12 of each month."""


class DatasetPreset(Protocol):
    """Derives `output_columns`, such as the timestamp, from a public dataset's `required_columns`."""

    @property
    def required_columns(self) -> tuple[str, ...]: ...

    @property
    def output_columns(self) -> tuple[str, ...]: ...

    @property
    def note(self) -> str: ...

    def has_required_columns(self, names: Iterable[str]) -> bool: ...

    def transform_frames(
        self, table: InputTable, frames: Iterable[pl.DataFrame], parser: TimeParser
    ) -> Iterator[pl.DataFrame]: ...


# Keyed by the value of `input.format`.
DatasetPresets = Mapping[str, DatasetPreset]


class ClickReader:
    def __init__(
        self,
        table: InputTable,
        settings: InputSettings,
        datasets: DatasetPresets,
        is_zero_shared: bool = False,
    ) -> None:
        self._table, self._report = table, table.report
        self._now_ms = int(time.time() * 1000) + _MAX_UTC_OFFSET_MS
        name = apply_preset(settings).format or detect_format(table.columns)
        if dataset := datasets.get(name or ""):
            if table.frames is not None and dataset.has_required_columns(table.columns):
                table.frames = dataset.transform_frames(table, table.frames, TimeParser(settings))
                table.columns = [*table.columns, *dataset.output_columns]
                self._report.add_note(dataset.note)
                self._report.time_spelling = f"invented from {', '.join(dataset.required_columns)}"
            else:
                # An already preprocessed copy of the dataset.
                name = None
        self.mapper = EventMapper(
            msgspec.structs.replace(settings, format=name), zero_is_shared=is_zero_shared, is_file=True
        )
        self._layout, self._fields = self.mapper.get_click_fields(tuple(table.columns))
        if table.frames is not None:
            self._require_columns(settings)
            amount_paths = [path for field in AMOUNT_FIELDS for path in self._layout.paths[field]]
            self._amount_columns = [str(path[0]) for path in amount_paths if len(path) == 1]
        if self._layout.has_order_lines:
            self._report.add_note("These are order lines: each is a purchase, and each order is a session.")
            if table.frames is not None:
                table.frames = fill_order_fields(table.frames, self._layout)
        if (described := table.container + (f", as {name}" if name else "")) not in self._report.formats:
            self._report.formats.append(described)
        self._report.fields = self._layout.describe_fields() | self._report.fields
        needed = dataset.required_columns if dataset and name else ()
        used = set(map(normalize_name, (*self._layout.get_columns(), *needed)))
        self._report.unused_columns = [
            column for column in table.columns if normalize_name(column) not in used
        ]

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        frames = self._iter_mapped_frames()
        for frame in number_repeated_lines(frames) if self._layout.has_order_lines else frames:
            self._report.accepted += len(frame)
            if "split" in frame.columns:
                frame = frame.with_columns(frame["split"].str.to_lowercase())
            if (submilliseconds := frame[TIME] % 10**6).max():
                frame = frame.with_columns(submilliseconds.cast(pl.Int32).alias(SUBMILLISECOND))
            yield frame.drop(LINE).with_columns(frame[TIME] // 10**6)
        self._report.record_shared_visitors(self.mapper.converter.shared_visitor_ids)

    def infer_date_order(self) -> DateOrder | None:
        """Read rows until a date determines the order of day and month."""
        for _, raw in self._table.iter_rows():
            describe_time_format(self.mapper, raw)
            if self.mapper.converter.time_parser.date_order:
                break
        return self.mapper.converter.time_parser.date_order

    def _iter_mapped_frames(self) -> Iterator[pl.DataFrame]:
        if self._table.frames is None:
            events = self._table.iter_rows()
            while batch := list(islice(events, _EVENTS_PER_FRAME)):
                self._report.rows += len(batch)
                self._record_time_format(batch)
                yield self._map_rows(batch)
            return
        rules, attribute_cache = self.mapper.converter, columnar.FieldCache()
        for frame in self._table.frames:
            if not rules.money.decimal_mark and any(field.name == "type" for field in self._fields):
                rules.money.decimal_mark = infer_table_decimal_mark(frame, self._amount_columns, self._report)
            self._report.rows += len(frame)
            self._record_time_format(
                iter_frame_rows(frame.head(100)) if not self._report.time_spelling else ()
            )
            if not columnar.is_columnar_compatible(frame, self._layout):
                yield self._map_rows(iter_frame_rows(frame))
                continue
            records, fallback_rows = columnar.map_frame(
                frame, self._fields, rules, self._now_ms, attribute_cache
            )
            self._report.skipped += len(frame) - len(records) - len(fallback_rows)
            if len(fallback_rows) and len(fallback_records := self._map_rows(iter_frame_rows(fallback_rows))):
                records = pl.concat([records, fallback_records], how="diagonal").sort(LINE)
            yield records

    def _map_rows(self, rows: Iterable[tuple[int, Any]]) -> pl.DataFrame:
        records, lines = list[dict[str, Any]](), []
        for line, raw in rows:
            if click := self.mapper.decode_native_click(raw, self._now_ms):
                click.timestamp *= 10**6
                records.append(msgspec.structs.asdict(click))
                lines.append(line)
                continue
            try:
                found, line_errors = self.mapper.map_records(raw, self._now_ms)
            except Rejected as error:
                if error.cause in (AMBIGUOUS, MIXED_ORDERS):
                    kind = AmbiguousDateError if error.cause == AMBIGUOUS else UserError
                    raise kind(f"{self._table.format_location(line)}: {error.reason}.") from None
                self._table.reject_row(line, error)
                continue
            for line_error in line_errors:
                self._table.reject_row(line, line_error)
            self._report.skipped += not found
            records += found
            lines += [line] * len(found)
        columns = [pl.Series(LINE, lines, pl.Int64)]
        for name in (*SCHEMA, *(label for label in LABELS if self._layout.paths[label])):
            values = [record.get(name) for record in records]
            if name == "attributes":
                values = [each and columnar.encode_cell(each) for each in values]
            if name in (TIME, "item_id", *LABELS) or values.count(None) < len(values):
                columns.append(pl.Series(name, values, columnar.get_column_type(name)))
        return pl.DataFrame(columns)

    def _record_time_format(self, rows: Iterable[tuple[int, Any]]) -> None:
        for _, raw in rows:
            if self._report.time_spelling:
                return
            self._report.time_spelling = describe_time_format(self.mapper, raw)

    def _require_columns(self, settings: InputSettings) -> None:
        paths, table = self._layout.paths, self._table
        absent = {
            f"{field} {' or '.join(map(repr, list_paths(given)))}": f"input.{field}"
            for field in paths
            if field != "attributes"
            and list_paths(given := getattr(settings, field, None))
            and not paths[field]
        }
        for text, (where, _) in zip(self.mapper.settings.where or {}, self._layout.where, strict=True):
            if not where:
                absent[repr(text)] = "input.where"
        if not absent:
            absent = {field: f"input.{field}" for field in ("item_id", TIME) if not paths[field]}
            if not (paths["visitor_id"] or paths["user_id"] or paths["session_id"]):
                absent["visitor_id or session_id"] = "input.session_id=COLUMN or --set input.visitor_id"
        if absent:
            options = " ".join(f"--set {option}=COLUMN" for option in dict.fromkeys(absent.values()))
            raise UserError(
                f"{table.name}: no column for {', '.join(absent)}. Its columns are "
                f"{table.format_columns()}. Name the right one with {options}. A file without a header needs "
                "--format or input.columns; a catalogue goes after --items."
            )


def describe_time_format(mapper: EventMapper, raw: Any) -> str | None:
    """Return a description of the timestamp format of `raw`, or None if it has no valid timestamp."""
    try:
        event, layout, _ = mapper.unwrap_click_event(raw)
        element = layout.get_elements(event or {})[0]
        time, date = (
            get_first_value(layout.paths[name], event or {}, element, {""}) for name in (TIME, "date")
        )
        return mapper.converter.time_parser.describe_value(combine_date_time(time, date))
    except Rejected:
        return None
