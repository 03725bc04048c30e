"""Common aliases of each field, and their resolution against a source's column names."""

import re
from collections.abc import Iterable
from functools import cache

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.paths import Path, parse_path
from nextclick_streams.mapping.settings import InputSettings, Paths
from nextclick_streams.mapping.values import DEFAULT_ATTRIBUTES, normalize_name

_OTHER_ITEM_IDS = (
    "sku product_sku item_sku aid asin parent_asin movie_id book_id stock_code product_code item_code "
    "lineitem_sku item product"
)
# Aliases by setting, in order of preference. Matching ignores case, spaces and punctuation.
CLICK_NAMES = {
    "item_id": f"item_id product_id article_id {_OTHER_ITEM_IDS} variant_sku variant_id",
    "timestamp": "timestamp event_timestamp event_time event_datetime datetime ts occurred_at clicked_at "
    "viewed_at order_datetime order_timestamp order_time ordered_at order_created_at purchased_at "
    "transaction_time created_at date_created time event_date invoice_date order_date purchase_date "
    "transaction_date sale_date date",
    "visitor_id": "visitor_id anonymous_id user_pseudo_id client_id cookie_id device_id distinct_id visitor",
    "user_id": "user_id customer_id customer_number customer_no buyer_id user customer uid",
    "session_id": "session_id user_session visit_id session",
    "event_id": "event_id message_id",
    "recommendation_id": "recommendation_id",
    "type": "event_type event_name action_type behavior_type event action type",
    "order_id": "order_id order_number order_no invoice_no invoice_id invoice_number invoice transaction_id "
    "transaction_no receipt_id amazon_order_id",
    "quantity": "quantity qty lineitem_quantity item_quantity order_quantity quantity_ordered qty_ordered "
    "quantity_purchased quantity_refund product_qty",
    "price": "price unit_price lineitem_price item_price product_price price_each item_cost",
    "revenue": "revenue item_revenue line_revenue line_total line_amount row_total sales",
    "currency": "currency currency_code order_currency order_currency_code price_currency",
    "order_line": "order_line order_line_id line_item_id",
    # Amounts that the source has converted. They take precedence, so that one total covers all currencies.
    "usd_revenue": "revenue_usd revenue_in_usd item_revenue_in_usd",
    "usd_price": "price_usd price_in_usd",
    # Used only for evaluation, and only in files.
    "split": "split",
    "period": "period",
}
CATALOG_ID_NAMES = (
    f"item_id product_id article_id movie_id id {_OTHER_ITEM_IDS} handle url_handle variant_sku"
)
_BOOKKEEPING_WORDS = {
    "position",
    "surcharge",
    "tax",
    "taxable",
    "fulfillment",
    "grams",
    "seo",
    "config",
    "margin",
}
_BOOKKEEPING_WORDS |= {"cost", "image", "images", "steuerstatus", "steuerklasse", "angebotspreis", "shipping"}
_OTHER_PRICE_WORDS = {"regular", "sale", "special", "compare", "strikethrough", "wholesale", "msrp", "map"}


class ColumnNames:
    """An index of a table's columns or an event's keys, by exact and by normalised name."""

    def __init__(self, names: Iterable[str]) -> None:
        names = [name for name in names if isinstance(name, str)]
        self._exact = set(names)
        self._normalized = {normalize_name(name): name for name in reversed(names) if normalize_name(name)}

    def find_columns(self, names: str) -> list[str]:
        """Return the source's columns that match the space-separated aliases in `names`."""
        found = (
            name if name in self._exact else self._normalized.get(normalized)
            for name, normalized in _normalize_aliases(names)
        )
        return list(dict.fromkeys(filter(None, found)))

    def resolve_aliases(self, names: str) -> tuple[Path, ...]:
        return tuple((column,) for column in self.find_columns(names))

    def resolve_paths(self, paths: Paths) -> tuple[Path, ...]:
        found: list[Path] = []
        for text in list_paths(paths):
            # A flattened export names a column by the full path or by its last segment.
            if column := self._find_column(text):
                found.append((column,))
                continue
            try:
                head, *rest = parse_path(text)
            except UserError:
                # Not a path, but a column name such as "price [EUR]" that is absent from this input.
                continue
            if heads := self._match_columns(str(head)):
                found += [(column, *rest) for column in heads]
            elif rest and isinstance(rest[-1], str) and (column := self._find_column(rest[-1])):
                found.append((column,))
        return tuple(dict.fromkeys(found))

    def _find_column(self, name: str) -> str | None:
        return name if name in self._exact else self._normalized.get(normalize_name(name))

    def _match_columns(self, name: str) -> list[str]:
        if name.endswith("*"):
            return [
                column
                for normalized, column in self._normalized.items()
                if normalized.startswith(normalize_name(name))
            ]
        return [column] if (column := self._find_column(name)) else []


@cache
def _normalize_aliases(names: str) -> list[tuple[str, str]]:
    return [(name, normalize_name(name)) for name in names.split()]


def list_paths(paths: Paths | None) -> list[str]:
    return [text for text in ([paths] if isinstance(paths, str) else paths or ()) if text]


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words: `mainCategory` and `Main Category` both return ["main", "category"]."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def get_configured_paths(settings: InputSettings) -> list[str]:
    fields = [
        getattr(settings, field, None) for field in (*CLICK_NAMES, "catalog_item_id", "catalog_available")
    ]
    groups = [*fields, *(settings.attributes or {}).values(), *(settings.where or {})]
    return [text for paths in groups for text in list_paths(paths)]


def get_known_names(settings: InputSettings) -> set[str]:
    """Return the normalised aliases and configured paths, for header detection."""
    aliases = " ".join(
        [*CLICK_NAMES.values(), CATALOG_ID_NAMES, DEFAULT_ATTRIBUTES, "available availability"]
    )
    return {normalize_name(name) for name in (*aliases.split(), *get_configured_paths(settings))} - {""}


def is_bookkeeping_attribute(name: str) -> bool:
    """Return whether the attribute `name` is one that buyers do not choose by, such as a cost or a tax class."""
    words = set(split_words(name))
    return (
        not words.isdisjoint(_BOOKKEEPING_WORDS)
        or ("price" in words and not words.isdisjoint(_OTHER_PRICE_WORDS))
        or words == {"group", "id"}
    )
