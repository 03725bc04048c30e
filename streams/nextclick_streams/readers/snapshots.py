"""Reads catalogues of timestamped property snapshots, such as RetailRocket's."""

import time
from functools import lru_cache
from typing import Any

import msgspec
import polars as pl

from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry
from nextclick_streams.mapping.availability import parse_flag
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.names import ColumnNames
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import MAX_ATTRIBUTES, convert_attributes, normalize_attribute_name
from nextclick_streams.readers import columnar
from nextclick_streams.readers.delimited import LINE
from nextclick_streams.readers.tables import InputTable


def read_snapshots(table: InputTable, settings: InputSettings) -> pl.DataFrame:
    """Return the columns `item_id`, `timestamp`, `property` and `value`, in time order."""
    item, timestamp_column, name, value = (
        ColumnNames(table.columns).find_columns(usual)[0]
        for usual in ("item_id", "timestamp item_timestamp", "property", "value")
    )
    # A snapshot has an item and a timestamp, so click validation applies to it.
    as_click: dict[str, Any] = {
        "item_id": item,
        "timestamp": timestamp_column,
        "visitor_id": name,
        "type": "",
    }
    mapper = EventMapper(
        msgspec.structs.replace(settings, format=None, types=None, where=None, **as_click), is_file=True
    )
    (_, fields), report = mapper.get_click_fields(tuple(table.columns)), table.report
    if table.frames is None:
        raise UserError(f"{table.name}: snapshots of properties must be CSV or Parquet. Convert the file.")
    report.formats.append(f"{table.container}, as snapshots of properties")
    parts, now_ms = [], int(time.time() * 1000)
    for frame in table.frames:
        report.rows += len(frame)
        named = frame.filter(~frame[name].cast(pl.String).str.contains("^[0-9]+$").fill_null(False))
        if len(named) < len(frame):
            report.skipped += len(frame) - len(named)
            report.add_note("Properties that have only a number for a name are skipped.")
        records, invalid_rows = columnar.map_frame(named, fields, mapper.converter, now_ms)
        for line in invalid_rows[LINE]:
            table.reject_row(line, Rejected("the row lacks a valid time, item or property", "bad snapshot"))
        values = named.select(
            LINE, value=named[value].cast(pl.String).replace(list(mapper.converter.missing_values), None)
        )
        rows = records.join(values, on=LINE, maintain_order="left").select(
            LINE, "item_id", pl.col("timestamp") // 10**6, "value", property="visitor_id"
        )
        parts.append(_reject_invalid_availability(rows, table).drop(LINE))
    report.accepted += sum(map(len, parts))
    report.require_accepted_rows(table.name, "snapshots")
    snapshots = pl.concat(parts).sort("timestamp", maintain_order=True)
    renamed = {name: normalize_attribute_name(name) for name in snapshots["property"].unique()}
    if len(renamed) > MAX_ATTRIBUTES:
        raise UserError(
            f"{table.name}: more than {MAX_ATTRIBUTES} properties. Keep only those that are needed."
        )
    return snapshots.with_columns(pl.col("property").replace(renamed))


def _reject_invalid_availability(rows: pl.DataFrame, table: InputTable) -> pl.DataFrame:
    names = [name for name in rows["property"].unique() if normalize_attribute_name(name) == "available"]
    invalid_lines = []
    for line, value in (
        rows.filter(pl.col("property").is_in(names)).select(LINE, "value").drop_nulls().iter_rows()
    ):
        try:
            _is_available(value)
        except Rejected as error:
            table.reject_row(line, error)
            invalid_lines.append(line)
    return rows.filter(~pl.col(LINE).is_in(invalid_lines))


@lru_cache(1024)
def _is_available(value: str) -> bool:
    return parse_flag(value, "available")


def build_latest_entries(snapshots: pl.DataFrame) -> list[CatalogEntry]:
    entries: dict[str, CatalogEntry] = {}
    for item_id, name, value in snapshots.select("item_id", "property", "value").iter_rows():
        entry = entries.get(item_id) or entries.setdefault(item_id, CatalogEntry(item_id, available=None))
        if name != "available":
            entry.attributes[name] = value
        elif value is not None:
            entry.available = _is_available(value)
    return [
        msgspec.structs.replace(entry, attributes=convert_attributes(entry.attributes, set()))
        for entry in entries.values()
    ]


def join_snapshots(clicks: pl.DataFrame, snapshots: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """As-of join `snapshots` to the time-ordered `clicks`, by item."""
    keys = clicks.select("item_id", "timestamp")
    values = {
        name: keys.join_asof(history, on="timestamp", by="item_id", check_sortedness=False)["value"]
        for name, history in snapshots.items()
    }
    joined = pl.DataFrame(values).to_struct().struct.json_encode()
    if "attributes" in clicks.columns:
        # The last duplicate key of a JSON object takes precedence, so the click's attributes override.
        joined = (joined.str.head(-1) + "," + clicks["attributes"].str.slice(1)).fill_null(joined)
    return clicks.with_columns(attributes=joined)
