"""Applies the field mapping to a frame, evaluating each field's rule once per distinct value.

No mapping rule is defined here. Ids and timestamps, which rarely repeat, have fast paths for their simplest
formats. All other rows fall back to `EventMapper`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import polars as pl

from nextclick_streams.mapping.click_fields import REQUIRED, TIME, ClickFieldConverter, Field, Skipped
from nextclick_streams.mapping.click_layout import ClickLayout
from nextclick_streams.mapping.mapper import CLOCK_SKEW_MS
from nextclick_streams.mapping.times import LATEST_MS, NANOSECONDS, TimeParser
from nextclick_streams.mapping.values import MAX_ID_CHARACTERS, Rejected
from nextclick_streams.readers.column_types import cast_times_to_text
from nextclick_streams.readers.delimited import LINE

_TYPES = {TIME: pl.Int64, "revenue": pl.Float64}
_VALUE, _OUTCOME = "\0value", "\0outcome"
_USED, _SKIPPED, _REJECTED = range(3)
_ISO = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-5][0-9](\.[0-9]{1,9})?"
_UTC = r"(Z| UTC|\+00:00)"
_MAX_CACHED_ROWS = 200_000

# Maps input cells to a field's value and outcome.
FieldCache = dict[tuple[Any, ...], tuple[Any, int]]


class MappedFrame(NamedTuple):
    # One column per field, plus LINE.
    records: pl.DataFrame
    # Input rows for row-wise mapping. Rows in neither frame were skipped.
    fallback_rows: pl.DataFrame


def get_column_type(field: str) -> type[pl.DataType]:
    return _TYPES.get(field, pl.String)


def encode_cell(value: Any) -> Any:
    """Encode a dict of attributes as JSON text, and return other values unchanged."""
    return msgspec.json.encode(value).decode() if isinstance(value, dict) else value


def is_columnar_compatible(frame: pl.DataFrame, layout: ClickLayout) -> bool:
    """Return whether each row of `frame` is one click with scalar values."""
    types = [frame.schema[column] for column in layout.get_columns()]
    return not layout.arrays and not any(dtype.is_nested() or dtype.is_object() for dtype in types)


def map_frame(
    frame: pl.DataFrame,
    fields: list[Field],
    rules: ClickFieldConverter,
    now_ms: int,
    attribute_cache: FieldCache | None = None,
) -> MappedFrame:
    """Map `frame` to click records. `attribute_cache` is shared between the frames of one table."""
    rows, records, fallback_rows = frame, frame.select(LINE), [frame.clear()]
    for field in fields:
        inputs = rows.select(list(dict.fromkeys(str(path[0]) for paths in field.inputs for path in paths)))
        if field.types:
            if "type" not in records.columns or not (applies := records["type"].is_in(field.types)).any():
                continue
            inputs = inputs.select(pl.when(applies).then(pl.all()))
        values, outcomes = _read_field(
            inputs, len(rows), field, rules, attribute_cache if field.name == "attributes" else None
        )
        if field.name:
            records = records.with_columns(values.alias(field.name))
        if outcomes is not None and (outcomes != _USED).any():
            fallback_rows.append(rows.filter(outcomes == _REJECTED))
            rows, records = rows.filter(outcomes == _USED), records.filter(outcomes == _USED)
    is_valid = records[TIME] < (min(now_ms + CLOCK_SKEW_MS, LATEST_MS) + 1) * 10**6
    for group in REQUIRED:
        present = [records[name].is_not_null() for name in group if name in records.columns]
        is_valid &= present[0] | present[-1]
    if "revenue" in records.columns:
        is_valid &= records["revenue"].fill_null(0) >= 0
    if not is_valid.all():
        fallback_rows.append(rows.filter(~is_valid))
        records = records.filter(is_valid)
    return MappedFrame(records, pl.concat(fallback_rows).sort(LINE))


def map_distinct_values(
    column: pl.Series, convert: Callable[[str], Any], dtype: type[pl.DataType]
) -> pl.Series:
    """Apply `convert` once per distinct value of `column`. Null or rejected values map to null."""
    field = Field(column.name, (((column.name,),),), lambda text: text and convert(text), {""})
    return _map_distinct_rows(column.to_frame(), column.to_frame(), field, dtype)[_VALUE]


def _read_field(
    inputs: pl.DataFrame, row_count: int, field: Field, rules: ClickFieldConverter, cache: FieldCache | None
) -> tuple[pl.Series, pl.Series | None]:
    """Return each row's value and outcome. The outcomes are None if all rows are accepted."""
    if not inputs.width:
        inputs = pl.select(constant=pl.repeat(0, row_count))
    fast_values = _read_fast_path(inputs.to_series(), field, rules)
    if fast_values is not None and not fast_values.has_nulls():
        return fast_values, None
    inputs = cast_times_to_text(inputs)
    fallback_inputs = inputs if fast_values is None else inputs.filter(fast_values.is_null())
    read = _map_distinct_rows(inputs, fallback_inputs, field, get_column_type(field.name), cache)
    values = read[_VALUE] if fast_values is None else fast_values.fill_null(read[_VALUE])
    return values, read[_OUTCOME].fill_null(_USED)


def _map_distinct_rows(
    inputs: pl.DataFrame,
    fallback_inputs: pl.DataFrame,
    field: Field,
    dtype: type[pl.DataType],
    cache: FieldCache | None = None,
) -> pl.DataFrame:
    # Preserve row order, because an early date may determine the format of later ones.
    distinct, names = fallback_inputs.unique(maintain_order=True), fallback_inputs.columns
    cache, values, outcomes = {} if cache is None else cache, [], []
    if len(cache) > _MAX_CACHED_ROWS:
        cache.clear()
    for row in distinct.rows():
        if (result := cache.get(row)) is None:
            result = cache[row] = _evaluate_field(field, dict(zip(names, row, strict=True)))
        values.append(result[0])
        outcomes.append(result[1])
    distinct = distinct.with_columns(pl.Series(_VALUE, values, dtype), pl.Series(_OUTCOME, outcomes, pl.Int8))
    return inputs.join(distinct, on=inputs.columns, how="left", nulls_equal=True, maintain_order="left")


def _evaluate_field(field: Field, row: dict[str, Any]) -> tuple[Any, int]:
    try:
        return encode_cell(field.extract_value(row)), _USED
    except Skipped:
        return None, _SKIPPED
    except Rejected:
        return None, _REJECTED


def _read_fast_path(column: pl.Series, field: Field, rules: ClickFieldConverter) -> pl.Series | None:
    """Return the field's values, with null for rows that need the slow path, or None if it has no fast path."""
    if len(next(filter(None, field.inputs), [()])[0]) != 1:
        return None
    if field.name == TIME and not any(field.inputs[2:]):
        return _parse_simple_times(column, rules.time_parser)
    if field.name.endswith("_id") and (column.dtype.is_integer() or column.dtype == pl.String):
        ids = column.cast(pl.String)
        needs_fallback = ids.is_in(
            list(rules.visitor_placeholders | field.missing if field.name == "visitor_id" else field.missing)
        )
        if not column.dtype.is_integer():
            needs_fallback |= (ids.str.len_bytes() > MAX_ID_CHARACTERS) | ids.str.contains("+", literal=True)
        return ids.set(needs_fallback.fill_null(False), None) if needs_fallback.any() else ids
    return None


def _parse_simple_times(column: pl.Series, parser: TimeParser) -> pl.Series | None:
    if isinstance(column.dtype, pl.Datetime):
        unit = column.dtype.time_unit
        if column.dtype.time_zone is None:
            column = column.dt.replace_time_zone(str(parser.zone), ambiguous="null", non_existent="null")
        return _convert_to_nanoseconds(column.to_physical(), unit, parser)
    if parser.format or not (column.dtype.is_integer() or column.dtype in (pl.String, pl.Float64)):
        return None
    if column.dtype == pl.Float64:
        column = column.cast(pl.String)
    times = _convert_to_nanoseconds(column.cast(pl.Int64, strict=False), parser.unit, parser)
    if not times.has_nulls() or column.dtype != pl.String:
        return times
    seconds = column.str.contains(r"^[0-9]{9,10}\.[0-9]{1,9}$").fill_null(False)
    if seconds.any() and parser.unit in ("auto", "s"):
        integer_part, fraction = column.set(~seconds, None).str.split_exact(".", 1).struct.unnest()
        nanoseconds = fraction.str.pad_end(9, "0").cast(pl.Int64)
        times = times.fill_null(
            _convert_to_nanoseconds(integer_part.cast(pl.Int64), "s", parser) + nanoseconds
        )
    zone = _UTC + ("?" if str(parser.zone) == "UTC" else "")
    if (iso := column.str.contains(f"{_ISO}{zone}$").fill_null(False)).any():
        local = column.set(~iso, None).str.strip_suffix("+00:00").str.strip_chars_end("Z UTC")
        parsed = local.str.replace("T", " ", literal=True).str.to_datetime(
            "%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False, cache=False
        )
        times = times.fill_null(_convert_to_nanoseconds(parsed.to_physical(), "us", parser))
    return times


def _convert_to_nanoseconds(numbers: pl.Series, unit: str, parser: TimeParser) -> pl.Series:
    """Convert `numbers` in `unit` to nanoseconds. Implausible timestamps become null."""
    number = pl.lit(numbers)
    conversions = [
        pl.when(
            number.is_between(parser.earliest_ms * 10**6 // size, LATEST_MS * 10**6 // size, "left")
        ).then(number * size)
        for name, size in NANOSECONDS.items()
        if unit in (name, "auto")
    ]
    return pl.select(pl.coalesce(conversions)).to_series()
