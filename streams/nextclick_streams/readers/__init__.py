"""Reads clicks and catalogues from files and data frames."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl

from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.mapping.presets import apply_preset
from nextclick_streams.mapping.settings import DateOrder, InputSettings
from nextclick_streams.mapping.zero_visitor import ZeroVisitorDetector
from nextclick_streams.readers import items as catalogs
from nextclick_streams.readers.clicks import AmbiguousDateError, ClickReader, DatasetPresets
from nextclick_streams.readers.files import find_files
from nextclick_streams.readers.items import read_category_tree
from nextclick_streams.readers.overlap import FILE_INDEX, deduplicate_across_files
from nextclick_streams.readers.report import ReadReport, format_id_mismatch
from nextclick_streams.readers.snapshots import build_latest_entries, join_snapshots, read_snapshots
from nextclick_streams.readers.source import ClickSource, convert_to_clicks
from nextclick_streams.readers.tables import build_frame_table, open_table

__all__ = [
    "CatalogSource",
    "ClickSource",
    "ReadReport",
    "convert_to_clicks",
    "detect_content_type",
    "read_catalog",
    "read_category_tree",
    "read_clicks",
    "read_clicks_from_frame",
    "read_entries_from_frame",
    "read_inputs",
    "read_items",
]

log = logging.getLogger("nextclick.readers")
_DEFAULTS = InputSettings()
_NO_DATASETS: DatasetPresets = {}


class CatalogSource(NamedTuple):
    # For snapshot catalogues, each item's latest state.
    entries: list[CatalogEntry]
    report: ReadReport
    snapshots: pl.DataFrame | None = None

    def join_to_clicks(self, source: ClickSource) -> tuple[ClickSource, list[CatalogEntry]]:
        """Return the clicks and initial entries.

        Snapshots are joined per click, since their latest state would leak.
        """
        if self.snapshots is None:
            return source, self.entries
        histories = {str(name): history for (name,), history in self.snapshots.group_by("property")}
        if histories.pop("available", None) is not None:
            source.report.add_note(
                "Snapshots of `available` are not replayed: every item counts as available."
            )
        if histories:
            histories = dict(sorted(histories.items()))
            source = source.map_frames(lambda clicks: join_snapshots(clicks, histories))
        return source, []


def read_inputs(
    paths: Sequence[Path],
    items: Path | None,
    settings: InputSettings = _DEFAULTS,
    datasets: DatasetPresets = _NO_DATASETS,
) -> tuple[ClickSource, list[CatalogEntry]]:
    """Return the clicks, and the catalogue entries as of the first click."""
    catalog = _log_warnings(read_catalog(items, settings)) if items else None
    source = read_clicks(paths, settings, datasets)
    source, entries = catalog.join_to_clicks(source) if catalog else (source, [])
    if entries:
        aliases = [alias for entry in entries for alias in entry.aliases or ()]
        _warn_on_id_mismatch(source, pl.Series([entry.item_id for entry in entries] + aliases))
    return source, entries


def _warn_on_id_mismatch(source: ClickSource, catalog_ids: pl.Series) -> None:
    """Warn if most clicked ids are not in `catalog_ids`, as with clicks by SKU and a catalogue by product id."""
    count, example = 0, None
    for frame in source.iter_frames():
        # Impressions and refunds may have no item.
        unknown_ids = frame["item_id"].filter(
            ~frame["item_id"].is_in(catalog_ids.implode()) & (frame["item_id"] != "")
        )
        count, example = count + len(unknown_ids), example or unknown_ids.first()
    if 2 * count > source.total:
        source.report.add_note(format_id_mismatch(str(example), catalog_ids[0]))


def read_clicks(
    paths: Sequence[Path], settings: InputSettings = _DEFAULTS, datasets: DatasetPresets = _NO_DATASETS
) -> ClickSource:
    """Read and validate all of `paths` eagerly, so that errors surface before the first click is used."""
    files, date_order = find_files(paths), None
    try:
        source = _read_files(files, settings, datasets, date_order)
    except AmbiguousDateError:
        # One date order applies to all files, and the first unambiguous date may be in the last one.
        if (date_order := _infer_date_order(files, settings, datasets)) is None:
            raise
        source = _read_files(files, settings, datasets, date_order)
    if _is_zero_visitor_shared(source):
        source = _read_files(files, settings, datasets, date_order, is_zero_shared=True)
    source.report.require_accepted_rows(", ".join(map(str, paths)), "clicks")
    return source


def _is_zero_visitor_shared(source: ClickSource) -> bool:
    def iter_visitor_ids() -> Iterator[pl.Series]:
        return (frame["visitor_id"].drop_nulls() for frame in source.iter_frames() if "visitor_id" in frame)

    if not any((visitor_ids == "0").any() for visitor_ids in iter_visitor_ids()):
        return False
    counts = pl.concat(visitor_ids.value_counts() for visitor_ids in iter_visitor_ids())
    click_counts = dict(counts.group_by("visitor_id").sum().iter_rows())
    return ZeroVisitorDetector.from_click_counts(click_counts).is_shared


def _read_files(
    files: list[Path],
    settings: InputSettings,
    datasets: DatasetPresets,
    date_order: DateOrder | None,
    is_zero_shared: bool = False,
) -> ClickSource:
    report = ReadReport()

    def iter_frames() -> Iterator[pl.DataFrame]:
        nonlocal date_order
        for file_index, path in enumerate(files):
            with open_table(path, apply_preset(settings), report) as table:
                reader = ClickReader(table, settings, datasets, is_zero_shared)
                times = reader.mapper.converter.time_parser
                times.date_order = times.date_order or date_order
                for frame in reader.iter_frames():
                    yield (
                        frame.with_columns(pl.lit(file_index).alias(FILE_INDEX)) if len(files) > 1 else frame
                    )
                date_order = times.date_order

    source = ClickSource(iter_frames(), report, files)
    if len(files) > 1 and source.total:
        return ClickSource(deduplicate_across_files(source.iter_frames(), report), report, files)
    return source


def _infer_date_order(
    files: list[Path], settings: InputSettings, datasets: DatasetPresets
) -> DateOrder | None:
    for path in files:
        with open_table(path, apply_preset(settings), ReadReport()) as table:
            if order := ClickReader(table, settings, datasets).infer_date_order():
                return order
    return None


def read_items(path: Path, settings: InputSettings = _DEFAULTS) -> list[CatalogEntry]:
    """Return the final catalogue entries of `path`, and log rejected rows."""
    return _log_warnings(read_catalog(path, settings)).entries


def read_catalog(path: Path, settings: InputSettings = _DEFAULTS) -> CatalogSource:
    # `format` and `columns` apply only to clicks.
    settings = msgspec.structs.replace(settings, format=None, columns=None)
    report, entries, parts = ReadReport(), [], []
    for file in find_files([path]):
        with open_table(file, settings, report) as table:
            content = catalogs.detect_content_type(table, settings)
            if content == "category tree":
                raise UserError(
                    f"{file} is a tree of categories, not of items. Name it in input.category_tree."
                )
            if content == "snapshots":
                parts.append(read_snapshots(table, settings))
            else:
                entries += catalogs.read_entries(table, settings)
    report.require_accepted_rows(str(path), "items")
    if parts and entries:
        raise UserError(f"{path} mixes snapshots of properties with other files. Give one kind.")
    roots = read_category_tree(Path(settings.category_tree), settings)[0] if settings.category_tree else {}
    if not parts:
        for entry in entries if roots else ():
            if root := roots.get(str(entry.attributes.get("category_id"))):
                entry.attributes["top_category"] = root
        return CatalogSource(entries, report)
    snapshots = pl.concat(parts)
    if roots:
        top_categories = snapshots.filter(property="category_id").with_columns(
            pl.col("value").replace_strict(roots, default=None), property=pl.lit("top_category")
        )
        snapshots = pl.concat([snapshots, top_categories])
    snapshots = snapshots.sort("timestamp", maintain_order=True)
    return CatalogSource(build_latest_entries(snapshots), report, snapshots)


def detect_content_type(path: Path, settings: InputSettings = _DEFAULTS) -> catalogs.ContentType:
    """Return the content type of `path`, inferred from its columns."""
    with open_table(find_files([path])[0], apply_preset(settings), ReadReport()) as table:
        return catalogs.detect_content_type(table, settings)


def read_clicks_from_frame(
    frame: Any, settings: InputSettings = _DEFAULTS, datasets: DatasetPresets = _NO_DATASETS
) -> list[Click]:
    """Return the clicks of a polars or pandas `frame` in time order. An invalid row raises `UserError`."""
    report = ReadReport()
    source = ClickSource(
        ClickReader(build_frame_table(frame, report), settings, datasets).iter_frames(), report
    )
    _raise_on_rejects(report)
    return [click for chunk in source.iter_chunks() for click in chunk]


def read_entries_from_frame(frame: Any, settings: InputSettings = _DEFAULTS) -> list[CatalogEntry]:
    report = ReadReport()
    entries = catalogs.read_entries(build_frame_table(frame, report), settings)
    _raise_on_rejects(report)
    return entries


def _raise_on_rejects(report: ReadReport) -> None:
    for rejects in report.rejects.values():
        first = rejects.examples[0]
        raise UserError(f"{first.place}: {first.reason}. Rows that cannot be used: {report.rejected:,}.")


def _log_warnings(catalog: CatalogSource) -> CatalogSource:
    for line in catalog.report.get_warnings():
        log.warning("Catalogue: %s", line)
    return catalog
