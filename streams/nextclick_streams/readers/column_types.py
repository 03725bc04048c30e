"""Casts frame columns to the types that the field mapping reads without loss."""

from typing import Any

import numpy as np
import polars as pl

from nextclick_streams.mapping.times import LATEST_MS
from nextclick_streams.mapping.values import MAX_EXACT_FLOAT32, convert_numpy_values

_PANDAS_CELLS = {str: pl.String, int: pl.Int64, float: pl.Float64, bool: pl.Boolean}


def convert_pandas_column(column: Any) -> pl.Series:
    """Convert `column` to polars, whose own conversion requires pyarrow and rejects mixed types."""
    if column.dtype.kind == "M" and column.dt.tz is not None:
        return pl.Series(column.dt.tz_convert(None).dt.as_unit("us").to_numpy()).dt.replace_time_zone("UTC")
    if column.dtype.kind == "M":
        return pl.Series(column.dt.as_unit("us").to_numpy())
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iufb":
        return pl.Series(column.to_numpy())
    cells = convert_numpy_values(column.astype(object).where(column.notna(), None).tolist())
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {str, int}:  # spreadsheet ids such as 536365 and C536379
        cells, kinds = [None if cell is None else str(cell) for cell in cells], {str}
    try:
        return pl.Series(
            cells, dtype=_PANDAS_CELLS.get(kinds.pop(), pl.Object) if len(kinds) == 1 else pl.Object
        )
    except TypeError, OverflowError, UnicodeError:  # integer overflow, or invalid Unicode
        return pl.Series(cells, dtype=pl.Object)


def cast_inexact_numbers(column: pl.Series) -> pl.Series:
    """Cast `column` to text if conversion to Python numbers would change its values."""
    if column.dtype in (pl.Decimal, pl.Null, pl.Categorical, pl.Enum):
        return column.cast(pl.String)
    if column.dtype != pl.Float32:
        return column
    # Format rounded float32 values in scientific notation, so that they are rejected as ids or timestamps.
    rounded = column.filter(column.is_finite() & (column.abs() >= MAX_EXACT_FLOAT32)).unique()
    text = column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    formatted = pl.Series([f"{number:.7E}" for number in rounded], dtype=pl.String)
    return text.replace(rounded.cast(pl.String).str.strip_suffix(".0"), formatted)


def cast_times_to_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Cast temporal columns to text for reject messages. A value in the wrong unit may be out of range."""
    times = [column for column in frame if column.dtype in (pl.Datetime, pl.Date, pl.Time)]
    return (
        frame.with_columns(_clip_timestamps(column).cast(pl.String) for column in times) if times else frame
    )


def _clip_timestamps(times: pl.Series) -> pl.Series:
    if not isinstance(times.dtype, pl.Datetime) or times.dtype.time_unit == "ns":
        return times
    limit = 2 * LATEST_MS * (1 if times.dtype.time_unit == "ms" else 1000)
    return times.to_physical().clip(-limit, limit).cast(times.dtype)
