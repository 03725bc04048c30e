"""Maps source events to clicks and catalogue entries, identically for files, Kafka and HTTP."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgspec

from nextclick_streams.events import COMPLETE_MARKER_ID, CatalogEntry, Click
from nextclick_streams.mapping.amounts import MAX_AMOUNT
from nextclick_streams.mapping.click_fields import LABELS, REQUIRED, TIME, ClickFieldConverter, Field, Skipped
from nextclick_streams.mapping.click_layout import ClickLayout, build_click_layout
from nextclick_streams.mapping.deletions import DeletionResolver
from nextclick_streams.mapping.entry_layout import EntryLayout
from nextclick_streams.mapping.envelopes import drop_unchanged_columns, reject_base64_amounts, unwrap_envelope
from nextclick_streams.mapping.names import get_configured_paths
from nextclick_streams.mapping.paths import build_missing_value_error, get_first_value, parse_path
from nextclick_streams.mapping.placeholders import USER_PLACEHOLDERS
from nextclick_streams.mapping.presets import apply_preset, detect_format
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.times import EARLIEST_MS, LATEST_MS, build_future_time_error
from nextclick_streams.mapping.values import (
    MAX_ID_CHARACTERS,
    Rejected,
    convert_numpy_values,
    format_keys,
    format_value,
)
from nextclick_streams.registry import RegistryDecoder, is_framed

__all__ = ["EventMapper", "Rejected"]

log = logging.getLogger("nextclick.input")

MAX_EVENT_BYTES = 2**20
MAX_KEYS = 2_000
MAX_CLICKS_PER_EVENT = 10_000
# Below the session gap, so that a sender's fast clock cannot close other visitors' sessions.
CLOCK_SKEW_MS = 10 * 60_000
RESERVED_ID = Rejected(f"the item id {COMPLETE_MARKER_ID!r} is reserved; use another", "reserved item_id")

RawEvent = bytes | str | dict[str, Any] | None


class EventMapper:
    """Maps one source's events, which must be passed in order if they include catalogue deletions."""

    def __init__(
        self, settings: InputSettings, *, zero_is_shared: bool = False, is_file: bool = False
    ) -> None:
        self.settings = settings = apply_preset(settings)
        for text in get_configured_paths(settings):
            # Any other string may be a literal column name, so it is not validated as a path.
            if "[]" in text or "=" in text:
                parse_path(text)
        self.converter = ClickFieldConverter(settings, zero_is_shared, is_file)
        self._registry = RegistryDecoder(settings.schema_registry)
        self._uses_native_format = settings == InputSettings(schema_registry=settings.schema_registry)
        # A source has few distinct key sets, so name resolution is cached per key set.
        self.get_click_fields: Callable[[tuple[str, ...]], tuple[ClickLayout, list[Field]]]
        self.get_click_fields = lru_cache(64)(partial(_build_click_fields, settings, self.converter))
        self.get_entry_layout: Callable[[tuple[str, ...]], EntryLayout]
        self.get_entry_layout = lru_cache(64)(partial(EntryLayout, settings=settings))
        self._deletions = DeletionResolver(self.get_entry_layout, self._registry)

    def map_clicks(self, raw: RawEvent, now_ms: int, rejects: list[Rejected] | None = None) -> list[Click]:
        """Return the clicks in `raw`, or an empty list if it is filtered out.

        Raise `Rejected` if no line of the event is valid. Otherwise the errors of its invalid lines are appended
        to `rejects`, or logged if that is None.
        """
        if click := self.decode_native_click(raw, now_ms):
            return [click]
        records, errors = self.map_records(raw, now_ms)
        if rejects is not None:
            rejects += errors
        elif errors:
            log.warning("Rejected %d of an event's lines, such as %s.", len(errors), errors[0])
        return [_build_click(record) for record in records]

    def decode_native_click(self, raw: RawEvent, now_ms: int) -> Click | None:
        """Decode `raw` on the fast path for the native `Click` schema. Return None if any value needs conversion."""
        if not self._uses_native_format:
            return None
        try:
            if isinstance(raw, bytes):
                # A plus sign may belong to a rounded id, such as 2.05E+18.
                click = None if len(raw) > MAX_ID_CHARACTERS or _PLUS in raw else _decode_native(raw)
            elif isinstance(raw, str):
                return self.decode_native_click(raw.encode(), now_ms)
            else:
                return self.decode_native_click(_encode(msgspec.convert(raw, _NativeClick)), now_ms)
        except msgspec.MsgspecError, ValueError, TypeError, RecursionError:
            return None
        if (
            click is not None
            and click.attributes is None
            and EARLIEST_MS <= click.timestamp <= now_ms + CLOCK_SKEW_MS
            and (click.visitor_id or (click.session_id and not click.user_id))
            and (click.revenue is None or (click.type == "purchase" and 0 <= click.revenue < MAX_AMOUNT))
            and (click.type != "impression" or click.recommendation_id)
            and click.order_id is click.currency is click.order_line is None
            and USER_PLACEHOLDERS.isdisjoint(fields := _astuple(click))
        ):
            return Click(*fields)
        return None

    def map_records(self, raw: RawEvent, now_ms: int) -> tuple[list[dict[str, Any]], list[Rejected]]:
        """Return the fields of each valid line of `raw`, with nanosecond timestamps, and the other lines' errors."""
        event, layout, fields = self.unwrap_click_event(raw)
        if event is None:
            return [], []
        elements = layout.get_elements(event)
        if len(elements) > MAX_CLICKS_PER_EVENT:
            raise Rejected(f"the event holds more than {MAX_CLICKS_PER_EVENT:,} items; split it", "too large")
        records, errors, line_counts = [], dict[int, Rejected](), dict[str, int]()
        for index, element in enumerate(elements):
            try:
                record = _build_record(fields, event, element)
                _complete_record(record, has_element=element is not None)
                self._validate_record(record, layout, event, element, now_ms)
            except Skipped:
                continue
            except Rejected as error:
                errors[index] = error
                continue
            if index and record.get("event_id"):
                # Without a suffix, an order's second product would be deduplicated against its first.
                record["event_id"] = f"{record['event_id'][: MAX_ID_CHARACTERS - 5]}#{index}"
            if record.get("order_id") and record["type"] == "purchase":
                count = line_counts[record["item_id"]] = line_counts.get(record["item_id"], 0) + 1
                if count > 1 and not record.get("order_line"):
                    record["order_line"] = f"{record['item_id'][: MAX_ID_CHARACTERS - 6]}#{count}"
            records.append(record)
        if errors and not records:
            raise next(iter(errors.values()))
        return records, [
            Rejected(f"item {index + 1} of {len(elements)}: {error}", error.cause)
            for index, error in errors.items()
        ]

    def extract_key_and_time(self, raw: bytes | None) -> tuple[str, int] | None:
        """Return the visitor key and timestamp that the clicks in `raw` have if they are valid.

        Cheaper than `map_clicks`, with less validation. On None, the caller must use `map_clicks`.
        """
        if click := self.decode_native_click(raw, LATEST_MS):
            return click.visitor_id or click.session_id or "", click.timestamp
        try:
            event, _, fields = self.unwrap_click_event(raw)
            key_fields = [field for field in fields if field.name in ("visitor_id", "session_id", TIME)]
            if event is None or any(
                None in path for field in key_fields for paths in field.inputs for path in paths
            ):
                return None
            record = _build_record(key_fields, event, None)
        except Rejected:
            return None
        key = record.get("visitor_id") or record.get("session_id")
        return (key, record[TIME] // 10**6) if key and record.get(TIME) is not None else None

    def unwrap_click_event(self, raw: RawEvent) -> tuple[dict[str, Any] | None, ClickLayout, list[Field]]:
        """Return the unwrapped event, its layout and its fields. The event is None for a row update or deletion."""
        event = self.decode_event(raw)
        layout, fields = self.get_click_fields(tuple(event))
        # Configured paths may address the envelope directly.
        if layout.paths["item_id"] or (change := unwrap_envelope(event)).row is event:
            return event, layout, fields
        if change.op not in (None, "c", "r"):
            return None, layout, fields
        event = self.decode_event(change.decode_row())
        return event, *self.get_click_fields(tuple(event))

    def map_entries(
        self, raw: RawEvent, key: bytes | None = None, *, partial: bool = False
    ) -> list[CatalogEntry]:
        """Return the catalogue changes in `raw`. A tombstone (`raw` is None) deletes the item mapped to `key`."""
        change = unwrap_envelope({"payload": None} if raw is None else self.decode_event(raw))
        if change.op == "t":
            raise Rejected("a truncate is not supported; delete the items one by one", "truncate")
        if change.op == "d" or (change.row is None and change.op is None):
            return self._deletions.resolve_deletion(change.before, key)
        row = self.decode_event(change.decode_row())
        if len(changed_row := drop_unchanged_columns(row)) < len(row):
            row, partial = changed_row, True
        reject_base64_amounts(row)
        layout = self.get_entry_layout(tuple(row))
        entry = layout.build_entry(layout.require_item_id(row), row, partial)
        if entry.item_id == COMPLETE_MARKER_ID and (entry.attributes or change.op):
            raise Rejected(RESERVED_ID.reason, RESERVED_ID.cause)
        return [*self._deletions.record_row(entry.item_id, layout, row, key, change.op is not None), entry]

    def get_item_id_for_key(self, key: bytes) -> str | None:
        """Return the item id mapped to `key`, for persistence.

        The result is an empty string if the row was deleted, and None if `key` is unknown or is itself the item
        id.
        """
        return self._deletions.get_item_id(key)

    def restore_key(self, key: bytes, item_id: str | None) -> None:
        """Restore a mapping returned by `get_item_id_for_key`."""
        self._deletions.restore_key(key, item_id)

    def decode_event(self, raw: Any) -> dict[str, Any]:
        if raw is None:
            raise Rejected("the message has no value", "empty message")
        event = raw
        if isinstance(raw, bytes | str):
            if len(raw) > MAX_EVENT_BYTES:
                raise Rejected(f"the event is larger than {MAX_EVENT_BYTES:,} bytes", "too large")
            event = (
                self._registry.decode_message(raw)
                if isinstance(raw, bytes) and is_framed(raw)
                else _decode_json(raw)
            )
        else:
            event = convert_numpy_values(raw)
        if not isinstance(event, dict):
            raise Rejected(f"the event is {format_value(event)}; send one JSON object", "not an object")
        if len(event) > MAX_KEYS:
            raise Rejected(f"the event has more than {MAX_KEYS:,} fields", "too large")
        return event

    def _validate_record(
        self, record: dict[str, Any], layout: ClickLayout, event: dict[str, Any], element: Any, now_ms: int
    ) -> None:
        for group in REQUIRED:
            if record.get(group[0]) is None and record.get(group[-1]) is None:
                raise self._build_missing_field_error(group, layout, event, element)
        if record[TIME] // 10**6 > now_ms + CLOCK_SKEW_MS:
            raise build_future_time_error(
                get_first_value(layout.paths[TIME], event, element, self.converter.missing_values)
            )

    def _build_missing_field_error(
        self, group: tuple[str, ...], layout: ClickLayout, event: dict[str, Any], element: Any
    ) -> Rejected:
        field_names = " or ".join(group)
        sources = (*group, "user_id") if "visitor_id" in group else group
        if paths := [path for field in sources for path in layout.paths[field]]:
            return build_missing_value_error(field_names, paths, event, element)
        detected_format = None if self.settings.format else detect_format(map(str, event))
        hint = (
            f"try --format {detected_format}"
            if detected_format
            else f"if it has another name, set input.{group[0]}"
        )
        return Rejected(
            f"no {field_names} in an event with {format_keys(event)}; {hint}", f"no {field_names}"
        )


class _NativeClick(Click, forbid_unknown_fields=True):
    pass


_decode_native = msgspec.json.Decoder(_NativeClick).decode
_encode, _astuple, _PLUS = msgspec.json.encode, msgspec.structs.astuple, ord("+")


def _build_click_fields(
    settings: InputSettings, converter: ClickFieldConverter, columns: tuple[str, ...]
) -> tuple[ClickLayout, list[Field]]:
    layout = build_click_layout(columns, settings)
    return layout, converter.build_fields(layout)


def _build_record(fields: list[Field], event: dict[str, Any], element: Any) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for field in fields:
        if not field.types or record.get("type") in field.types:
            record[field.name] = field.extract_value(event, element)
    record.pop("", None)
    return record


def _complete_record(record: dict[str, Any], has_element: bool) -> None:
    """Apply the rules that depend on several fields of `record`. Columnar mapping leaves such rows to this."""
    if (record.get("revenue") or 0) < 0:
        record.update(type="refund", revenue=-record["revenue"], order_line=None)
    if record.get("type") == "impression":
        # An impression without an item id refers to the whole list.
        record["item_id"] = record.get("item_id") or ""
    elif record.get("type") == "refund" and record.get("order_id"):
        if not has_element:
            record["item_id"] = record.get("item_id") or ""
        # The order identifies the buyer, whom a back office may not name.
        if not record.get("visitor_id"):
            record["session_id"] = record.get("session_id") or record["order_id"]


def _build_click(record: dict[str, Any]) -> Click:
    for label in LABELS:
        record.pop(label, None)
    record[TIME] //= 10**6
    return Click(**record)


def _decode_json(raw: bytes | str) -> Any:
    try:
        return msgspec.json.decode(raw if isinstance(raw, str) else raw.decode("utf-8-sig"))
    except UnicodeError:
        raise Rejected("the event is not UTF-8 text", "not UTF-8") from None
    except RecursionError:
        raise Rejected("the event is nested too deeply", "too large") from None
    except msgspec.DecodeError as error:
        raise Rejected(f"the event is not JSON: {error}", "not JSON") from None
