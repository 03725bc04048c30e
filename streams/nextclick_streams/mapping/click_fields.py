"""Converters from source values to click fields, shared by row-wise and columnar mapping."""

import re
from collections.abc import Callable, Set
from functools import lru_cache, partial
from typing import Any, NamedTuple

from nextclick_streams.events import AttributeValue, ClickType, EventType
from nextclick_streams.mapping.amounts import convert_amount
from nextclick_streams.mapping.click_layout import ClickLayout
from nextclick_streams.mapping.lists import ListSplitter
from nextclick_streams.mapping.money import CURRENCY_INPUTS, REVENUE_INPUTS, MoneyConverter
from nextclick_streams.mapping.paths import Path, decode_embedded_json, get_first_value
from nextclick_streams.mapping.placeholders import (
    EMPTY,
    EVENT_PLACEHOLDERS,
    ITEM_PLACEHOLDERS,
    MISSING,
    USER_PLACEHOLDERS,
    VISITOR_PLACEHOLDERS,
)
from nextclick_streams.mapping.settings import InputSettings, SourceType
from nextclick_streams.mapping.times import TimeParser
from nextclick_streams.mapping.values import (
    Rejected,
    convert_attributes,
    convert_id,
    format_value,
    is_missing,
    normalize_keyword,
    normalize_name,
)

# In epoch nanoseconds. `Click` stores milliseconds, but files are sorted at full precision.
TIME = "timestamp"
LABELS = ("split", "period")
# A click requires at least one field of each group.
REQUIRED = (("item_id",), (TIME,), ("visitor_id", "session_id"))

_TYPE_ALIASES: dict[SourceType | None, str] = {
    "view": "view views viewed click clicks page_view pv detail product_view product_viewed viewed_product "
    "view_product view_item item_view product_clicked select_item",
    "cart": "cart carts add add_to_cart added_to_cart add_to_basket product_added product_added_to_cart",
    "purchase": "purchase purchases purchased order orders buy transaction order_completed",
    "impression": "impression impressions",
    "cart_remove": "cart_remove remove remove_from_cart removed_from_cart remove_from_basket product_removed "
    "product_removed_from_cart",
    "refund": "refund refunds refunded order_refunded",
    None: "fav favorite favourite wishlist add_to_wishlist search begin_checkout",
}
_TYPES = {normalize_name(word): kind for kind, words in _TYPE_ALIASES.items() for word in words.split()}
_CANCELLED_STATUSES = {"cancelled", "canceled", "refunded", "returned", "voided", "void", "failed", "expired"}
_ORDER_TYPES: tuple[EventType, ...] = ("purchase", "refund")
_MAX_TYPE_CHARACTERS = 100
_MAX_SEQUENCE = 999
_TIME_OF_DAY = re.compile("[0-9]{1,2}:[0-9]{2}")


class Skipped(Exception):
    """The event is valid, but is filtered out and produces no click."""


class Field(NamedTuple):
    """`convert` receives the first non-missing value of each of `inputs`. An empty `name` marks a filter."""

    name: str
    inputs: tuple[tuple[Path, ...], ...]
    convert: Callable[..., Any]
    missing: Set[str]
    # If not empty, the field is read only for these event types.
    types: tuple[EventType, ...] = ()

    def extract_value(self, event: dict[str, Any], element: Any = None) -> Any:
        """Return the converted value from `event` or its array `element`, or raise `Skipped` or `Rejected`."""
        return self.convert(*[get_first_value(paths, event, element, self.missing) for paths in self.inputs])


class ClickFieldConverter:
    """Converts one source's values. A file reader sets the date order and decimal mark that it infers."""

    def __init__(self, settings: InputSettings, zero_is_shared: bool, is_file: bool) -> None:
        self._settings = settings
        self.time_parser = TimeParser(settings, infers_order=is_file)
        self.money = MoneyConverter(settings.decimal_mark)
        self.missing_values = MISSING.union(settings.null_values)
        self.visitor_placeholders = VISITOR_PLACEHOLDERS.union(
            settings.null_values, ["0"] if zero_is_shared else []
        )
        # Placeholder visitor ids seen so far.
        self.shared_visitor_ids: set[str] = set()
        self._list_splitter = ListSplitter(settings.list_separator)
        self._types = _TYPES
        if settings.types is not None:
            self._types = {
                normalize_name(normalize_keyword(word)): kind for word, kind in settings.types.items()
            }

    def build_fields(self, layout: ClickLayout) -> list[Field]:
        """Return the fields that `layout` provides, filters first."""
        paths, missing, nulls = layout.paths, self.missing_values, self._settings.null_values

        def get_inputs(*names: str) -> tuple[tuple[Path, ...], ...]:
            return tuple(paths[name] for name in names)

        def build_id_field(
            name: str, placeholders: frozenset[str], types: tuple[EventType, ...] = ()
        ) -> Field:
            return Field(name, get_inputs(name), partial(_convert_id, name), placeholders.union(nulls), types)

        fields = [
            Field("", (where,), partial(_require_allowed_value, allowed), missing)
            for where, allowed in layout.where
        ]
        # A quantity column without a type column indicates a sales table.
        is_sales_table = paths["quantity"] and not paths["type"] and not layout.has_order_lines
        default = self._settings.default_type or ("purchase" if is_sales_table else "view")
        if paths["type"] or layout.has_order_lines or default != "view" or self._settings.types is not None:
            order_paths = paths["order_id"] if layout.has_order_lines else ()
            fields.append(
                Field(
                    "type",
                    (paths["type"], order_paths, paths["recommendation_id"]),
                    partial(self._convert_type, default),
                    EVENT_PLACEHOLDERS.union(nulls) if order_paths else missing,
                )
            )
        # A refund's total applies only if it names no item.
        money_paths = paths | ({} if paths["refund_total"] else {"item_id": ()})
        revenue_inputs, currency_inputs = (
            tuple(money_paths[name] for name in names) for names in (REVENUE_INPUTS, CURRENCY_INPUTS)
        )
        visitors = tuple((path,) for path in dict.fromkeys(paths["visitor_id"] + paths["user_id"]))
        attribute_paths = (paths["attributes"], *layout.attributes.values())
        optional = [
            Field(
                "",
                get_inputs("quantity", "order_status", "cancelled"),
                self._require_sale,
                missing,
                ("purchase",),
            ),
            build_id_field("item_id", ITEM_PLACEHOLDERS),
            Field("visitor_id", visitors, self._convert_visitor_id, EMPTY),
            build_id_field("user_id", USER_PLACEHOLDERS),
            build_id_field("session_id", VISITOR_PLACEHOLDERS),
            build_id_field("event_id", EVENT_PLACEHOLDERS),
            build_id_field("recommendation_id", USER_PLACEHOLDERS),
            Field(TIME, get_inputs(TIME, "date", "sequence"), self._convert_timestamp, missing),
            Field("revenue", revenue_inputs, self._convert_revenue, missing, _ORDER_TYPES),
            Field("currency", currency_inputs, self.money.convert_currency, missing, _ORDER_TYPES),
            build_id_field("order_id", USER_PLACEHOLDERS, _ORDER_TYPES),
            build_id_field("order_line", ITEM_PLACEHOLDERS, ("purchase",)),
            Field(
                "attributes",
                attribute_paths,
                partial(self._convert_attributes, tuple(layout.attributes)),
                missing,
            ),
            *(Field(label, get_inputs(label), _convert_label, missing) for label in LABELS),
        ]
        return fields + [field for field in optional if any(field.inputs)]

    def _convert_type(
        self, default: ClickType, value: Any, order_id: Any, recommendation_id: Any
    ) -> EventType:
        has_explicit_types = self._settings.types is not None
        if value is None and not has_explicit_types:
            return default if order_id is None else "purchase"
        word = _normalize_type(value)
        kind = self._types.get(word)
        needs_recommendation_id = kind in ("impression", "click_through")
        if kind and not (needs_recommendation_id and is_missing(recommendation_id, USER_PLACEHOLDERS)):
            return "view" if kind == "click_through" else kind
        if has_explicit_types or word in self._types:
            raise Skipped
        raise Rejected(
            f"the event type {format_value(value)} is unknown; list the types to keep in input.types, "
            'or set input.type to "" if this is not the kind of event',
            "unknown type",
        )

    def _require_sale(self, quantity: Any, status: Any, cancelled: Any) -> None:
        if (
            self.money.parse_field("quantity", quantity) == 0
            or (status is not None and normalize_keyword(status).removeprefix("wc-") in _CANCELLED_STATUSES)
            or (cancelled is not None and normalize_keyword(cancelled) not in ("0", "false", "f", "no", "n"))
        ):
            raise Skipped

    def _convert_visitor_id(self, *ids: Any) -> str | None:
        for value in ids:
            if not is_missing(value, self.visitor_placeholders):
                return convert_id(value, "visitor_id")
            if value is not None:
                self.shared_visitor_ids.add(str(value).removesuffix(".0"))
        return None

    def _convert_timestamp(self, time: Any, date: Any, sequence: Any) -> int | None:
        if time is None:
            return None
        nanoseconds = self.time_parser.parse_nanoseconds(combine_date_time(time, date))
        if sequence is None:
            return nanoseconds
        # Sources with a `sequence` have microsecond timestamps, so it only breaks ties.
        return nanoseconds + min(max(int(convert_amount(sequence) or 0), 0), _MAX_SEQUENCE)

    def _convert_revenue(self, quantity: Any, *amounts: Any) -> float | None:
        total = self.money.compute_total(quantity, *amounts)
        if not total and (self.money.parse_field("quantity", quantity) or 0) < 0:
            raise Skipped  # a return that has no amount
        return total

    def _convert_attributes(
        self, names: tuple[str, ...], nested: Any, *values: Any
    ) -> dict[str, AttributeValue] | None:
        attributes = convert_attributes(dict(zip(names, values, strict=True)), self.missing_values)
        if nested is not None:
            attributes |= convert_attributes(decode_embedded_json(nested), self.missing_values)
        return self._list_splitter.split_attributes(attributes) or None


def combine_date_time(time: Any, date: Any) -> Any:
    return (
        f"{date} {time}" if date is not None and isinstance(time, str) and _TIME_OF_DAY.match(time) else time
    )


def _normalize_type(value: Any) -> str:
    if isinstance(value, str) and len(value) < _MAX_TYPE_CHARACTERS:
        return _normalize_type_cached(value)
    return "" if value is None else normalize_name(normalize_keyword(value))


@lru_cache(256)
def _normalize_type_cached(text: str) -> str:
    return normalize_name(normalize_keyword(text))


def _require_allowed_value(allowed: frozenset[str], value: Any) -> None:
    if value is None or normalize_keyword(value) not in allowed:
        raise Skipped


def _convert_id(field: str, value: Any) -> str | None:
    return None if value is None else convert_id(value, field)


def _convert_label(value: Any) -> str | None:
    return None if value is None else convert_id(str(value).removesuffix(".0"), "split or period")
