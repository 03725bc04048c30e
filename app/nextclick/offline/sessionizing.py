"""Assigns sessions to a data frame of clicks, as a replay would."""

from collections.abc import Iterator

import polars as pl

from nextclick.catalog.catalog import Catalog
from nextclick.settings import Settings
from nextclick_streams.events import CLICK_TYPES, SessionPrefix
from nextclick_streams.readers import convert_to_clicks
from nextclick_streams.sessions.sessionizer import Sessionizer


def sessionize_frame(frame: pl.DataFrame, settings: Settings, catalog: Catalog) -> pl.DataFrame:
    """Return the views, carts and purchases of `frame`, deduplicated and with the aliases of `catalog` resolved.

    The result has a `session_id` column, and a `session` column that is unique across visitors.
    """
    frame = _resolve_aliases(frame.filter(pl.col("type").is_in(CLICK_TYPES)), catalog)
    if all(frame[name].null_count() == len(frame) for name in ("visitor_id", "event_id", "order_id")):
        return frame.with_columns(session="session_id")
    # A prefix's id is its session id, made unique across visitors, followed by `-` and its position.
    names = [
        (prefix.session_id, prefix.id.rpartition("-")[0]) if prefix else (None, None)
        for prefix in iter_row_prefixes(Sessionizer(settings.gap_ms, settings.retention_ms), frame)
    ]
    columns = pl.DataFrame(names, {"session_id": pl.String, "session": pl.String}, orient="row")
    return frame.with_columns(columns).drop_nulls("session")


def iter_row_prefixes(sessionizer: Sessionizer, frame: pl.DataFrame) -> Iterator[SessionPrefix | None]:
    """Yield the session prefix of each row of `frame`, or None if `sessionizer` drops it (a duplicate, for
    example).
    """
    for clicks in map(convert_to_clicks, frame.drop("attributes").iter_slices()):
        for click in clicks:
            yield next(iter(sessionizer.add_events([click]).prefixes), None)


def _resolve_aliases(frame: pl.DataFrame, catalog: Catalog) -> pl.DataFrame:
    """Columnar form of `Catalog.resolve_clicks`."""
    item_ids = frame["item_id"].unique().to_list()
    resolved = zip(item_ids, catalog.resolve_ids(item_ids), strict=True)
    if not (product_ids := {alias: item_id for alias, item_id in resolved if alias != item_id}):
        return frame
    return frame.with_columns(
        item_id=pl.col("item_id").replace(product_ids),
        order_line=pl.when(pl.col("order_id").is_not_null()).then(pl.coalesce("order_line", "item_id")),
    )
