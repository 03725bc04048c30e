"""Reads catalogues from item tables and change logs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from nextclick_streams.errors import UserError
from nextclick_streams.events import COMPLETE_MARKER_ID, CatalogEntry
from nextclick_streams.mapping.mapper import RESERVED_ID, EventMapper, Rejected
from nextclick_streams.mapping.names import ColumnNames, list_paths, split_words
from nextclick_streams.mapping.presets import detect_format
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import DEFAULT_ATTRIBUTES, format_value, normalize_name
from nextclick_streams.mapping.variants import merge_feed_variants
from nextclick_streams.readers.products import ProductReader
from nextclick_streams.readers.report import ReadReport
from nextclick_streams.readers.tables import InputTable, open_table

ContentType = Literal["clicks", "items", "snapshots", "category tree"]
_MAX_TREE_DEPTH = 50
_VISITOR_WORDS = {"session", "visitor", "cookie"}
# Timestamp columns that also occur in catalogues.
_RECORD_TIMES = "created_at date_created date"


def detect_content_type(table: InputTable, settings: InputSettings) -> ContentType:
    normalized_columns = set(map(normalize_name, table.columns))
    if normalized_columns >= {"categoryid", "parentid"} and not normalized_columns & {
        "itemid",
        "productid",
        "id",
        "sku",
    }:
        return "category tree"
    if is_snapshot_table(table):
        return "snapshots"
    mapper, columns, names = EventMapper(settings), tuple(table.columns), ColumnNames(table.columns)
    layout, paths = mapper.get_entry_layout(columns), mapper.get_click_fields(columns)[0].paths
    if (
        not layout.item_id
        or detect_format(columns)
        or any(_VISITOR_WORDS & {*split_words(name)} for name in columns)
    ):
        return "clicks"
    has_visitor = paths["visitor_id"] or paths["user_id"] or paths["session_id"]
    if paths["item_id"] and (
        has_visitor or set(paths["timestamp"]) - set(names.resolve_aliases(_RECORD_TIMES))
    ):
        return "clicks"
    # `input.item_id` matches a column of this file, and no column is an item attribute.
    has_attributes = (
        names.find_columns(f"{DEFAULT_ATTRIBUTES} title name") or "available" in layout.describe_fields()
    )
    return "clicks" if settings.item_id and paths["item_id"] and not has_attributes else "items"


def is_snapshot_table(table: InputTable) -> bool:
    normalized_columns = set(map(normalize_name, table.columns))
    return normalized_columns >= {"itemid", "property", "value"} and bool(
        normalized_columns & {"timestamp", "itemtimestamp"}
    )


def read_entries(table: InputTable, settings: InputSettings) -> list[CatalogEntry]:
    entries, report = _read_all_entries(table, settings), table.report
    if any(entry.item_id == COMPLETE_MARKER_ID for entry in entries):
        entries = [entry for entry in entries if entry.item_id != COMPLETE_MARKER_ID]
        report.accepted -= 1
        report.add_reject(table.name, RESERVED_ID)
    if unpriced := [entry for entry in entries if isinstance(entry.attributes.get("price"), str)]:
        report.add_note(
            f"The price of {len(unpriced):,} items is not a number, such as "
            f"{format_value(unpriced[0].attributes['price'])} of {format_value(unpriced[0].item_id)}."
        )
    return entries


def _read_all_entries(table: InputTable, settings: InputSettings) -> list[CatalogEntry]:
    mapper, report = EventMapper(settings), table.report
    layout = mapper.get_entry_layout(tuple(table.columns))
    vendor_name = layout.roles.vendor.name
    report.formats.append(table.container + (f", as {vendor_name}" if vendor_name else ""))
    report.fields |= layout.describe_fields()
    if table.frames is None:
        return merge_feed_variants(list(_iter_log_entries(table, mapper)))
    if not layout.item_id or (list_paths(settings.catalog_available) and not layout.available):
        if {"op", "after"} <= set(table.columns):
            return list(_iter_log_entries(table, mapper))
        field = "catalog_available" if layout.item_id else "catalog_item_id"
        raise UserError(
            f"{table.name}: no column for {field.removeprefix('catalog_')}. Its columns are "
            f"{table.format_columns()}. Name the right one with --set input.{field}=COLUMN."
        )
    accepted = report.accepted
    entries = ProductReader(table, layout, settings.catalog_item_id is not None).read_products()
    if (merged_row_count := report.accepted - accepted - len(entries)) > 0:
        report.add_note(
            f"{merged_row_count:,} rows are further variants, images or changes, and were merged into their products."
        )
    return entries


def _iter_log_entries(table: InputTable, mapper: EventMapper) -> Iterator[CatalogEntry]:
    for line, event in table.iter_rows():
        table.report.rows += 1
        try:
            found = mapper.map_entries(event)
        except Rejected as error:
            table.reject_row(line, error)
            continue
        table.report.accepted += len(found)
        table.report.skipped += not found
        yield from found


def read_category_tree(path: Path, settings: InputSettings) -> tuple[dict[str, str], ReadReport]:
    """Return each category's root and a report, from a table of `categoryid` and `parentid`."""
    report = ReadReport()
    with open_table(path, settings, report) as table:
        if detect_content_type(table, settings) != "category tree":
            raise UserError(f"{path}: a category tree has the columns categoryid and parentid.")
        entries = read_entries(table, InputSettings(catalog_item_id="categoryid"))
    parents = {
        entry.item_id: str(parent)
        for entry in entries
        for name, parent in entry.attributes.items()
        if normalize_name(name) == "parentid"
    }
    roots = {}
    for entry in entries:
        root = entry.item_id
        for _ in range(_MAX_TREE_DEPTH):
            root = parents.get(root, root)
        if parents.get(root, root) != root:
            raise UserError(f"{path}: category {entry.item_id!r} never leads to a root. Remove the cycle.")
        roots[entry.item_id] = root
    report.fields.clear()
    return roots, report
