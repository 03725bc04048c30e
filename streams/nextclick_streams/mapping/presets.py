"""Presets: predefined `[input]` settings for named formats."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.settings import InputSettings, Paths
from nextclick_streams.mapping.values import normalize_name


class FormatPreset(NamedTuple):
    settings: InputSettings = InputSettings()
    # Columns or top-level keys that together identify the format.
    signature: tuple[str, ...] = ()
    # A column name prefix that identifies the format by itself.
    prefix: str = ""
    # Paths of fields that are no settings: `usd_revenue` and `usd_price`; `refund_total` and `usd_refund_total`
    # of a refund without items; and `sequence`, which orders events that share a timestamp.
    paths: Mapping[str, Paths] = {}


_SNOWPLOW_ENTITY = "contexts_com_snowplowanalytics_snowplow_ecommerce"


def _build_segment_paths(*fields: str) -> Paths:
    return tuple(f"properties.{parent}{field}" for parent in ("products[].", "") for field in fields)


def _build_snowplow_paths(field: str, entity: str = "product") -> tuple[str, ...]:
    # An event has any number of products, and one of each other entity.
    column_index, entity_index = ("[]", "[]") if entity == "product" else ("[0]", "")
    # Loaders suffix the column name with the schema version: _1, or _1_0_0 with one column per revision.
    return (
        f"{_SNOWPLOW_ENTITY}_{entity}_1*{column_index}.{field}",
        f"contexts.data[schema=iglu:com.snowplowanalytics.snowplow.ecommerce/{entity}/*]{entity_index}.data.{field}",
    )


def _build_snowplow_order_paths(field: str) -> tuple[str, ...]:
    return _build_snowplow_paths(field, "transaction") + _build_snowplow_paths(field, "refund")


_PRODUCT_ATTRIBUTE_FIELDS = {"category": "category", "brand": "brand", "price": "price", "title": "name"}
_SEGMENT = FormatPreset(
    InputSettings(
        visitor_id="anonymousId",
        user_id="userId",
        session_id="",
        item_id=_build_segment_paths("product_id", "productId", "id", "sku"),
        timestamp=("timestamp", "originalTimestamp"),
        event_id="messageId",
        recommendation_id=_build_segment_paths("recommendation_id"),
        type="event",
        types={
            "Product Viewed": "view",
            "Product Added": "cart",
            "Order Completed": "purchase",
            "Product List Viewed": "impression",
            "Product Clicked": "click_through",
            "Product Removed": "cart_remove",
            "Order Refunded": "refund",
            "Order Cancelled": "refund",
        },
        order_id=("properties.order_id", "properties.orderId"),
        currency=("properties.currency", "properties.products[].currency"),
        # The event-level `revenue` is the order total.
        revenue="",
        price=_build_segment_paths("price"),
        quantity=_build_segment_paths("quantity"),
        attributes={name: _build_segment_paths(field) for name, field in _PRODUCT_ATTRIBUTE_FIELDS.items()},
    ),
    ("messageId", "type", "properties"),
    paths={"refund_total": ("properties.revenue", "properties.total")},
)

PRESETS = {
    "segment": _SEGMENT,
    "rudderstack": _SEGMENT,
    "ga4": FormatPreset(
        InputSettings(
            visitor_id="user_pseudo_id",
            user_id="user_id",
            session_id="",
            item_id="items[].item_id",
            timestamp="event_timestamp",
            time_unit="us",
            event_id="",
            recommendation_id=(
                "items[].item_params[key=recommendation_id].value.string_value",
                "event_params[key=recommendation_id].value.string_value",
            ),
            type="event_name",
            types={
                "view_item": "view",
                "add_to_cart": "cart",
                "purchase": "purchase",
                "view_item_list": "impression",
                "select_item": "click_through",
                "remove_from_cart": "cart_remove",
                "refund": "refund",
            },
            order_id=(
                "ecommerce.transaction_id",
                "event_params[key=transaction_id].value.string_value",
                "event_params[key=transaction_id].value.int_value",
            ),
            currency="event_params[key=currency].value.string_value",
            revenue=("items[].item_refund", "items[].item_revenue"),
            price="items[].price",
            quantity="items[].quantity",
            attributes={
                "category": "items[].item_category",
                "brand": "items[].item_brand",
                "price": "items[].price",
                "title": "items[].item_name",
            },
        ),
        ("user_pseudo_id", "event_name", "items"),
        paths={
            "usd_revenue": ("items[].item_refund_in_usd", "items[].item_revenue_in_usd"),
            "usd_price": "items[].price_in_usd",
            "refund_total": "ecommerce.refund_value",
            "usd_refund_total": "ecommerce.refund_value_in_usd",
            "sequence": "batch_event_index",
        },
    ),
    "snowplow": FormatPreset(
        InputSettings(
            visitor_id="domain_userid",
            user_id="user_id",
            session_id="",
            item_id=_build_snowplow_paths("id"),
            timestamp=("derived_tstamp", "collector_tstamp"),
            event_id="event_id",
            # The product schema has no recommendation id field, so `creative_id` carries it.
            recommendation_id=_build_snowplow_paths("creative_id"),
            type=(
                "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1*.type",
                "unstruct_event.data.data.type",
            ),
            types={
                "product_view": "view",
                "add_to_cart": "cart",
                "transaction": "purchase",
                "list_view": "impression",
                "list_click": "click_through",
                "remove_from_cart": "cart_remove",
                "refund": "refund",
            },
            order_id=_build_snowplow_order_paths("transaction_id"),
            currency=_build_snowplow_order_paths("currency") + _build_snowplow_paths("currency"),
            revenue="",
            price=_build_snowplow_paths("price"),
            quantity=_build_snowplow_paths("quantity"),
            attributes={
                name: _build_snowplow_paths(field) for name, field in _PRODUCT_ATTRIBUTE_FIELDS.items()
            },
        ),
        ("derived_tstamp", "event_vendor"),
        f"{_SNOWPLOW_ENTITY}_product_1",
        {"refund_total": _build_snowplow_paths("refund_amount", "refund")},
    ),
    # The only customer id is an e-mail address, which must not appear in responses by default.
    "shopify_orders": FormatPreset(
        InputSettings(
            order_id="Name",
            # Many shops assign no SKUs. The catalogue lists the line's name as an alias.
            item_id=("Lineitem sku", "Lineitem name"),
            timestamp="Created at",
            type="",
            visitor_id="",
        ),
        ("Name", "Created at", "Lineitem quantity"),
    ),
    "etsy_orders": FormatPreset(
        InputSettings(item_id=("SKU", "Item Name"), timestamp="Sale Date", date_order="mdy"),
        ("Sale Date", "Item Name", "Buyer"),
    ),
    # H&M's transactions: one row per purchased unit, with a date and no time.
    "hm": FormatPreset(InputSettings(timestamp="t_dat", default_type="purchase"), ("t_dat", "article_id")),
    # OTTO's "session" is one user's activity over several weeks.
    "otto": FormatPreset(
        InputSettings(
            visitor_id="session",
            session_id="",
            item_id="events[].aid",
            timestamp="events[].ts",
            type="events[].type",
        ),
        ("session", "events"),
    ),
    # The category column is the click's context, such as an offer, not a stable item attribute.
    "yoochoose": FormatPreset(InputSettings(columns=("session_id", "timestamp", "item_id", "context"))),
    # These three formats have no time of day. The file reader synthesises a `timestamp` column.
    "diginetica": FormatPreset(InputSettings(visitor_id=""), ("timeframe", "eventdate")),
    "tmall": FormatPreset(
        InputSettings(
            types={"0": "view", "1": "cart", "2": "purchase"},
            attributes={"category": "cat_id", "brand": "brand_id", "seller": "seller_id"},
        ),
        ("cat_id", "time_stamp", "action_type"),
    ),
    "uci": FormatPreset(
        InputSettings(
            item_id="page 2 (clothing model)",
            attributes={"category": "page 1 (main category)", "colour": "colour", "price": "price"},
        ),
        ("page 2 (clothing model)", "order"),
    ),
    # The default aliases cover these formats, and Debezium envelopes are always unwrapped.
    "rees46": FormatPreset(),
    "retailrocket": FormatPreset(),
    "recbole": FormatPreset(),
    "movielens": FormatPreset(),
    "debezium": FormatPreset(),
}
# File types are detected from content, but are also accepted as values of `format`.
_FILE_TYPES = ("csv", "tsv", "json", "jsonl", "parquet")


def detect_format(names: Iterable[str]) -> str | None:
    present = set(map(normalize_name, names))
    for name, preset in PRESETS.items():
        if preset.signature and present.issuperset(map(normalize_name, preset.signature)):
            return name
        if preset.prefix and any(column.startswith(normalize_name(preset.prefix)) for column in present):
            return name
    return None


def apply_preset(settings: InputSettings) -> InputSettings:
    """Return `settings` with each field that is at its default taken from the preset of `settings.format`."""
    name = (settings.format or "").lower()
    if not name or name in _FILE_TYPES:
        return msgspec.structs.replace(settings, format=None)
    if name not in PRESETS:
        raise UserError(f"--format: {settings.format!r} is unknown. Use one of {', '.join(sorted(PRESETS))}.")
    defaults = msgspec.structs.asdict(InputSettings())
    overrides = {
        key: value for key, value in msgspec.structs.asdict(settings).items() if value != defaults[key]
    }
    return msgspec.structs.replace(PRESETS[name].settings, **(overrides | {"format": name}))
