"""Builds the session and item data frames for `nextclick prepare`."""

import polars as pl

from nextclick.catalog.catalog import Catalog
from nextclick.offline.sessionizing import sessionize_frame
from nextclick.settings import Settings
from nextclick_streams.events import CatalogEntry
from nextclick_streams.readers import ClickSource, convert_to_clicks

_COLUMNS = ("session_id", "item_id", "timestamp", "type", "attributes")


def build_session_frame(source: ClickSource, entries: list[CatalogEntry], settings: Settings) -> pl.DataFrame:
    """Return the clicks of `source` with the session ids that a replay would assign, and without visitor ids."""
    catalog = Catalog(settings.catalog)
    catalog.upsert_entries(entries)
    frame = sessionize_frame(source.collect_frame(), settings, catalog)
    return frame.with_columns(session_id="session").select(_COLUMNS)


def build_item_frame(
    clicks: pl.DataFrame, entries: list[CatalogEntry], settings: Settings
) -> pl.DataFrame | None:
    """Return the attributes of the clicked items, from `entries` or else from each item's first click."""
    item_ids = clicks["item_id"].unique(maintain_order=True).to_list()
    catalog, clicked = Catalog(settings.catalog), set(item_ids)
    catalog.upsert_entries(entry for entry in entries if entry.item_id in clicked)
    clicks_with_attributes = clicks.drop_nulls("attributes").unique(
        ["item_id", "attributes"], keep="first", maintain_order=True
    )
    # Apply in reverse order, so that the earliest value is written last.
    catalog.update_from_clicks(convert_to_clicks(clicks_with_attributes.reverse()))
    columns = {}
    for name in catalog.all_attributes:
        values = pl.Series(
            [list(catalog.get_values(item, name)) or None for item in item_ids], dtype=pl.List(pl.String)
        )
        columns[name] = values if (values.list.len() > 1).any() else values.list.first()
    return pl.DataFrame(columns).with_columns(item_id=pl.Series(item_ids)) if columns else None
