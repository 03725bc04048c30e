"""Tests of the presets, with events in each vendor's documented schema."""

import json

import pytest

from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings

TIMESTAMP = 1_700_000_000_000
ISO = "2023-11-14T22:13:20.000Z"
ATTRIBUTES = {"category": "games", "brand": "acme", "price": 18.5}


def map_clicks(preset, event, **options):
    return EventMapper(InputSettings(format=preset, **options)).map_clicks(
        json.dumps(event).encode(), TIMESTAMP
    )


def build_track_event(name, properties, **fields):
    common = {"type": "track", "anonymousId": "anon", "userId": "login", "messageId": "m", "timestamp": ISO}
    return common | {"event": name, "properties": properties} | fields


@pytest.mark.parametrize("preset", ["segment", "rudderstack"])
def test_segment_preset_maps_ecommerce_events(preset):
    product = {"product_id": "p1", "sku": "other", **ATTRIBUTES}
    assert map_clicks(preset, build_track_event("Product Viewed", product)) == [
        Click("p1", TIMESTAMP, "anon", None, "m", "view", ATTRIBUTES, "login")
    ]
    [cart] = map_clicks(preset, build_track_event("Product Added", product, anonymousId=None))
    assert (cart.visitor_id, cart.type) == ("login", "cart")
    order = map_clicks(
        preset, build_track_event("Order Completed", {"products": [product, {"product_id": 2}]})
    )
    assert [(click.item_id, click.type) for click in order] == [("p1", "purchase"), ("2", "purchase")]
    assert map_clicks(preset, build_track_event("Product List Viewed", {"products": [product]})) == []
    assert map_clicks(preset, {"type": "identify", "userId": "login", "traits": {}}) == []


def test_segment_preset_uses_id_fallbacks_and_per_product_revenue():
    products = [{"sku": "a", "price": 2, "quantity": 3}, {"id": "b", "price": 5, "recommendation_id": "r"}]
    event = build_track_event("Order Completed", {"order_id": "o", "revenue": 11, "products": products})
    assert [
        (click.item_id, click.revenue, click.recommendation_id) for click in map_clicks("segment", event)
    ] == [
        ("a", 6, None),
        ("b", 5, "r"),
    ]
    assert EventMapper(InputSettings(format="segment")).extract_key_and_time(json.dumps(event).encode()) == (
        "anon",
        TIMESTAMP,
    )
    [impression] = map_clicks("segment", build_track_event("Product List Viewed", {"recommendation_id": "r"}))
    assert (impression.type, impression.recommendation_id) == ("impression", "r")


def test_explicit_setting_overrides_preset():
    event = build_track_event("Product Viewed", {"product_id": "p1", "sku": "s1"})
    assert map_clicks("segment", event, item_id="properties.sku")[0].item_id == "s1"


def test_rejection_suggests_detected_format():
    event = {"user_pseudo_id": "1.2", "event_name": "view_item", "event_timestamp": TIMESTAMP, "items": []}
    with pytest.raises(Rejected, match="--format ga4"):
        map_clicks(None, event)


def test_ga4_preset_maps_bigquery_export():
    item = {"item_id": "p1", "item_category": "games", "item_brand": "(not set)"}
    # BigQuery's JSON export encodes 64-bit integers as strings.
    event = {
        "event_name": "view_item",
        "event_timestamp": str(TIMESTAMP * 1000),
        "user_pseudo_id": "12.34",
        "items": [item],
    }
    assert map_clicks("ga4", event) == [Click("p1", TIMESTAMP, "12.34", attributes={"category": "games"})]
    assert map_clicks("ga4", event | {"event_name": "view_item_list"}) == []
    items = [item | {"price": 2, "quantity": "3"}, item | {"price": 2, "item_revenue": 1.5}]
    event_params = [{"key": "recommendation_id", "value": {"string_value": "r"}}]
    order = map_clicks(
        "ga4", event | {"event_name": "purchase", "items": items, "event_params": event_params}
    )
    assert [(click.revenue, click.recommendation_id) for click in order] == [(6, "r"), (1.5, "r")]
    with pytest.raises(Rejected, match="no item_id"):
        map_clicks("ga4", event | {"items": [{"item_id": "(not set)", "item_name": "saw"}]})


def test_snowplow_preset_maps_flattened_and_self_describing_events():
    common = {"domain_userid": "d", "event_id": "e", "derived_tstamp": ISO, "event": "unstruct"}
    product, action = {"id": "p1", **ATTRIBUTES}, {"type": "product_view"}
    flattened = {
        "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1": action,
        "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1": [product],
    }
    entities = [
        {"schema": "iglu:com.snowplowanalytics.snowplow/web_page/jsonschema/1-0-0", "data": {"id": "page"}},
        {"schema": "iglu:com.snowplowanalytics.snowplow.ecommerce/product/jsonschema/1-0-0", "data": product},
    ]
    nested = {"unstruct_event": {"data": {"data": action}}, "contexts": {"data": entities}}
    expected = [Click("p1", TIMESTAMP, "d", None, "e", "view", ATTRIBUTES)]
    assert map_clicks("snowplow", common | flattened) == map_clicks("snowplow", common | nested) == expected
    assert map_clicks("snowplow", common | {"event": "page_view"}) == []
    versioned = {f"{name}_0_{n}": value if n else None for name, value in flattened.items() for n in (0, 2)}
    assert map_clicks("snowplow", common | versioned) == expected


def test_snowplow_transaction_maps_every_product():
    schema = "iglu:com.snowplowanalytics.snowplow.ecommerce/{}/jsonschema/1-0-0".format
    entities = [("transaction", "t"), ("product", "p1"), ("product", "p2")]
    event = {
        "domain_userid": "d",
        "derived_tstamp": ISO,
        "unstruct_event": {"data": {"data": {"type": "transaction"}}},
        "contexts": {"data": [{"schema": schema(kind), "data": {"id": id_}} for kind, id_ in entities]},
    }
    assert [click.item_id for click in map_clicks("snowplow", event)] == ["p1", "p2"]


@pytest.mark.parametrize("wrap", [lambda change: change, lambda change: {"schema": {}, "payload": change}])
def test_debezium_operations_map_to_entries(wrap):
    def map_entries(op, before, after, key=None):
        change = {
            "op": op,
            "before": before,
            "after": after,
            "source": {"table": "products"},
            "ts_ms": TIMESTAMP,
        }
        return EventMapper(InputSettings()).map_entries(json.dumps(wrap(change)).encode(), key)

    row = {"id": 7, "brand": "acme", "in_stock": 0}
    for op in "cur":
        assert map_entries(op, None, row) == [CatalogEntry("7", {"brand": "acme"}, available=False)]
    deleted = [CatalogEntry("7", available=False, deleted=True)]
    assert map_entries("d", row, None) == map_entries("d", None, None, key=b'{"id": 7}') == deleted
    with pytest.raises(Rejected, match="truncate"):
        map_entries("t", None, None)
