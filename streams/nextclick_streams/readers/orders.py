"""Handles order-line exports, where often only an order's first line has its timestamp, customer and status."""

from collections.abc import Iterable, Iterator

import polars as pl

from nextclick_streams.mapping.click_layout import ClickLayout

_ORDER_FIELDS = ("timestamp", "date", "visitor_id", "user_id", "order_status", "cancelled", "currency")
_LINE_KEY = ("order_id", "item_id", "timestamp")


def fill_order_fields(frames: Iterable[pl.DataFrame], layout: ClickLayout) -> Iterator[pl.DataFrame]:
    """Forward-fill empty _ORDER_FIELDS cells within each order."""
    order = str(layout.paths["order_id"][0][0])
    columns = {str(path[0]) for field in _ORDER_FIELDS for path in layout.paths[field]} - {order}
    last_line = None
    for frame in frames:
        if any(frame[name].dtype.is_nested() or frame[name].dtype.is_object() for name in (order, *columns)):
            yield frame
            continue
        lines = frame if last_line is None else pl.concat([last_line, frame])
        order_ids = lines[order].cast(pl.String)
        # Rows without an order id, such as views, are not grouped.
        is_new = (order_ids != order_ids.shift()).fill_null(True) | (order_ids == "").fill_null(True)
        lines = lines.with_columns(
            (pl.col(name).replace("", None) if lines[name].dtype == pl.String else pl.col(name))
            .forward_fill()
            .over(pl.lit(is_new.cum_sum()))
            for name in columns
        )
        last_line = lines.tail(1)
        yield lines.tail(len(frame))


def number_repeated_lines(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Set `order_line` where an order lists one item several times, as for two sizes of it.

    The sessionizer would otherwise drop those lines as an order that was sent again.
    """
    previous_keys: list[pl.DataFrame] = []  # of the last order, which may continue in the next frame
    for frame in frames:
        if "order_id" not in frame.columns or "order_line" in frame.columns or not len(frame):
            yield frame
            continue
        keys = pl.concat([*previous_keys, frame.select(_LINE_KEY)])
        previous_keys = [keys.filter(keys["order_id"] == keys["order_id"][-1])]
        if keys.is_duplicated().any():
            count = pl.int_range(1, pl.len() + 1).over(_LINE_KEY)
            is_repeated = (count > 1) & pl.col("order_id").is_not_null()
            lines = keys.select(order_line=pl.when(is_repeated).then(pl.format("{}#{}", "item_id", count)))
            frame = frame.with_columns(lines.tail(len(frame)))
        yield frame
