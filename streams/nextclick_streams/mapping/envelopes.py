"""Unwraps table rows from Kafka Connect and Debezium envelopes."""

import base64
import re
from decimal import Decimal
from typing import Any, NamedTuple

from nextclick_streams.mapping.names import split_words
from nextclick_streams.mapping.paths import decode_embedded_json
from nextclick_streams.mapping.values import Rejected, format_value

_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_MAX_SCALE = 1_000
_BASE64 = re.compile("(?:[A-Za-z0-9+/]{4}){0,8}(?:[A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)")
_AMOUNT_NAMES = {"price", "cost", "amount", "revenue", "total", "msrp", "weight", "stock", "quantity", "qty"}
# Debezium's placeholder for a large value that did not change, in the forms of text, binary, array and map columns.
_UNCHANGED = "__debezium_unavailable_value"
_UNCHANGED_TEXTS = {
    _UNCHANGED,
    f'"{_UNCHANGED}"',
    f'{{"{_UNCHANGED}":"{_UNCHANGED}"}}',
    base64.b64encode(_UNCHANGED.encode()).decode(),
}
_UNCHANGED_CONTAINERS = (
    _UNCHANGED.encode(),
    [_UNCHANGED],
    list(_UNCHANGED.encode()),
    {_UNCHANGED: _UNCHANGED},
)


class ChangeEvent(NamedTuple):
    """An unwrapped row. `op` is Debezium's operation (c, r, u, d or t), or None for a plain row."""

    row: Any
    op: str | None = None
    before: Any = None
    # Kafka Connect's schema of `row`, if the message includes one.
    schema: Any = None

    def decode_row(self) -> Any:
        """Return `row` with Kafka Connect's base64 decimals decoded to numbers."""
        if not isinstance(self.row, dict) or not (self.op or self.schema):
            return self.row
        return {name: self._decode_value(name, value) for name, value in self.row.items()}

    def _decode_value(self, name: str, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"scale", "value"}:
            return _decode_decimal(name, value["value"], value["scale"])
        if not isinstance(value, str) or not _BASE64.fullmatch(value):
            return value
        if field := _find_schema_field(self.schema, name):
            if field.get("name") != _DECIMAL:
                return value
            parameters = field.get("parameters")
            return _decode_decimal(
                name, value, parameters.get("scale") if isinstance(parameters, dict) else None
            )
        if not value.isdigit() and _is_amount_field(name):
            raise build_base64_error(name, value)
        return value


def unwrap_envelope(message: dict[str, Any]) -> ChangeEvent:
    row, schema = strip_schema(message), None
    if row is not message:
        schema = message.get("schema") or {"fields": []}
    if (
        isinstance(row, dict)
        and isinstance(row.get("op"), str)
        and ("after" in row or "before" in row or "source" in row)
    ):
        return ChangeEvent(
            decode_embedded_json(row.get("after")),
            row["op"],
            decode_embedded_json(row.get("before")),
            _find_schema_field(schema, "after"),
        )
    return ChangeEvent(row, schema=schema)


def strip_schema(message: Any) -> Any:
    """Return the payload if `message` has JsonConverter's form {"schema": ..., "payload": ...}, else `message`."""
    is_wrapped = (
        isinstance(message, dict) and "payload" in message and message.keys() <= {"schema", "payload"}
    )
    return message["payload"] if is_wrapped else message


def drop_unchanged_columns(row: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in row.items()
        if value not in (_UNCHANGED_TEXTS if type(value) is str else _UNCHANGED_CONTAINERS)
    }


def reject_base64_amounts(row: dict[str, Any]) -> None:
    """Raise `Rejected` for a base64 amount in a `row` that was unwrapped upstream.

    Without a schema, base64 is detectable only by its padding.
    """
    for name, value in row.items():
        if type(value) is str and value.endswith("=") and _BASE64.fullmatch(value) and _is_amount_field(name):
            raise build_base64_error(name, value)


def build_base64_error(name: str, value: Any) -> Rejected:
    return Rejected(
        f"{format_value(name)} is {format_value(value)}, a decimal in base64 without its scale; set the connector's "
        "decimal.handling.mode to string or double",
        "decimal in base64",
    )


def _is_amount_field(name: Any) -> bool:
    """Return whether the last word of `name` denotes an amount: true for `sale_price`, false for `price_type`."""
    return bool(_AMOUNT_NAMES.intersection(split_words(str(name))[-1:]))


def _find_schema_field(schema: Any, name: str) -> dict[str, Any] | None:
    fields = schema.get("fields") if isinstance(schema, dict) else None
    for field in fields if isinstance(fields, list) else ():
        if isinstance(field, dict) and field.get("field") == name:
            return field
    return None


def _decode_decimal(name: str, value: Any, scale: Any) -> Decimal | int:
    try:
        data = value if isinstance(value, bytes) else base64.b64decode(value, validate=True)
        if abs(decimal_places := int(scale)) > _MAX_SCALE:
            raise ValueError
    except ValueError, TypeError, OverflowError:
        raise build_base64_error(name, value) from None
    unscaled = int.from_bytes(data, signed=True)
    return Decimal(unscaled).scaleb(-decimal_places) if decimal_places else unscaled
