"""Amounts, currencies, refunds and invalid lines in events."""

import json

import msgspec
import numpy as np
import pytest

from nextclick_streams.events import Click
from nextclick_streams.mapping.amounts import convert_amount
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings

T = 1_700_000_000_000
PURCHASE = {"visitor_id": "v", "item_id": "a", "timestamp": T, "type": "purchase"}


def map_clicks(event, rejects=None, **options):
    return EventMapper(InputSettings(**options)).map_clicks(event, T, rejects)


def get_amounts(clicks):
    return [(click.type, click.item_id, click.order_id, click.revenue, click.currency) for click in clicks]


@pytest.mark.parametrize(
    ("texts", "amount"),
    [
        (
            [
                "100 kr.",
                "100,-",
                "100.\u2013",
                "kr 100:-",
                "100 \u0440\u0443\u0431.",
                "RM 100",
                "R 100",
                "S/.100",
            ],
            100,
        ),
        (["R$ 1.299,50", "1 299,50 zł", "CHF 1'299.50", "\u20bd1\u00a0299,50", "Rs.1,299.50"], 1299.5),
        (["-$5.50", "$-5.50", "($5.50)", "5,50-", "\u22125.5", "'-5.5"], -5.5),
        (["$.50", ",5"], 0.5),
        (["A4", "R2", "XL 100", "10-20", "1.2.3", "free", "(5)", "--5", "-$-5"], None),
    ],
)
def test_amount_spellings(texts, amount):
    assert [convert_amount(text) for text in texts] == [amount] * len(texts)


@pytest.mark.parametrize("field", ["price", "revenue", "quantity"])
def test_unreadable_amount_is_rejected(field):
    with pytest.raises(Rejected, match=f"{field} is 'ask us'") as caught:
        map_clicks(PURCHASE | {field: "ask us"})
    assert caught.value.cause == f"bad {field}"


def test_parsing_is_stateless_across_events():
    mapper = EventMapper(InputSettings())
    mapper.map_clicks(PURCHASE | {"revenue": "12,50", "timestamp": "13/01/2023"}, T)
    assert (
        mapper.map_clicks(PURCHASE | {"revenue": "1.299", "timestamp": "01/13/2023"}, T)[0].revenue == 1.299
    )
    with pytest.raises(Rejected, match="date_order"):
        mapper.map_clicks(PURCHASE | {"timestamp": "02/01/2023"}, T)
    assert map_clicks(PURCHASE | {"revenue": "1.299"}, decimal_mark=",")[0].revenue == 1299


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"revenue": 20, "currency": " usd"}, ("purchase", 20, "USD")),
        ({"price": "3,000 JPY", "quantity": 2}, ("purchase", 6000, "JPY")),
        ({"price": "20 €"}, ("purchase", 20, "EUR")),
        ({"revenue": 3000, "currency": "JPY", "revenue_in_usd": 21}, ("purchase", 21, "USD")),
        ({"price": 5, "quantity": -2}, ("refund", 10, None)),
        ({"revenue": -10, "quantity": -2}, ("refund", 10, None)),
        ({"type": "refund", "revenue": -5}, ("refund", 5, None)),
    ],
)
def test_revenue_has_currency_and_negative_line_is_refund(fields, expected):
    [click] = map_clicks(PURCHASE | fields)
    assert (click.type, click.revenue, click.currency) == expected


@pytest.mark.parametrize(
    "click",
    [
        Click("a", T, "v", type="purchase", revenue=2.5, order_id="o", currency="$", order_line="a#2"),
        Click("", T, None, "o", type="refund", order_id="o"),
        Click("a", T, "v", type="refund", revenue=1.0, currency="EUR"),
        Click("a", T, "v", type="cart_remove"),
    ],
)
def test_native_order_event_round_trips(click):
    assert map_clicks(msgspec.json.encode(click)) == [click]


def test_refund_needs_only_order_id_and_time():
    assert map_clicks({"type": "refund", "order_id": 7, "timestamp": T}) == [
        Click("", T, None, "7", type="refund", order_id="7")
    ]


def test_numpy_values_map_like_python_values():
    [click] = map_clicks(
        PURCHASE | {"price": np.float32(19.99), "quantity": np.int8(2), "item_id": np.int64(7)}
    )
    assert (click.item_id, click.revenue, click.attributes) == ("7", 39.98, {"price": 19.99})
    map_entries = EventMapper(InputSettings()).map_entries
    for fields in ({"stock": np.float32(0)}, {"available": np.False_}):
        [entry] = map_entries(
            {"id": "a", "attributes": {"price": np.float32(9.9), "tags": np.arange(2)}} | fields
        )
        assert (entry.attributes, entry.available) == ({"price": 9.9, "tags": [0, 1]}, False)
    with pytest.raises(Rejected, match="32-bit float"):
        map_clicks(PURCHASE | {"item_id": np.float32(2**24 + 1)})


@pytest.mark.parametrize("visitor_id", ['"null"', "'undefined'", '""', "%22null%22"])
def test_quoted_placeholder_is_no_visitor(visitor_id):
    event = json.dumps({"item_id": "a", "timestamp": T, "session_id": "s", "visitor_id": visitor_id})
    assert map_clicks(event) == [Click("a", T, None, "s")]


def build_segment_event(name, **properties):
    return {"event": name, "anonymousId": "z", "timestamp": T, "properties": properties}


def test_invalid_line_rejects_only_that_line(caplog):
    products = [
        {"sku": "a", "price": 2},
        {"name": "Gift wrap"},
        {"sku": "b", "price": "?"},
        {"sku": "a", "price": 3},
    ]
    event, rejects = build_segment_event("Order Completed", order_id="o", products=products), []
    clicks = map_clicks(event, rejects, format="segment")
    assert [(click.revenue, click.order_line) for click in clicks] == [(2, None), (3, "a#2")]
    assert [(error.cause, error.reason[:11]) for error in rejects] == [
        ("no item_id", "item 2 of 4"),
        ("bad price", "item 3 of 4"),
    ]
    assert map_clicks(event, format="segment") == clicks and "Rejected 2 of" in caplog.text
    with pytest.raises(Rejected, match="not a time"):
        map_clicks(event | {"timestamp": "soon"}, [], format="segment")


def test_refund_line_without_id_does_not_refund_whole_order():
    event = build_segment_event("Order Refunded", order_id="o", total=9, currency="eur")
    assert get_amounts(map_clicks(event, format="segment")) == [("refund", "", "o", 9, "EUR")]
    event["properties"]["products"] = [{"sku": "a"}, {"name": "Gift wrap"}]
    assert get_amounts(map_clicks(event, [], format="segment")) == [("refund", "a", "o", None, "EUR")]


def test_ga4_preset_prefers_converted_amounts_and_keeps_cart_events():
    def map_ga4(name, items, parameters=None, **ecommerce):
        event_params = [
            {"key": key, "value": {"string_value": text}} for key, text in (parameters or {}).items()
        ]
        event = {"event_name": name, "event_timestamp": T * 1000, "user_pseudo_id": "1.1", "items": items}
        event |= {"ecommerce": {"transaction_id": "T1"} | ecommerce, "event_params": event_params}
        return get_amounts(map_clicks(event, format="ga4"))

    item, yen = {"item_id": "a", "item_revenue": 3000}, {"currency": "JPY"}
    assert map_ga4("purchase", [item], yen) == [("purchase", "a", "T1", 3000, "JPY")]
    assert map_ga4("purchase", [item | {"item_revenue_in_usd": 20}], yen) == [
        ("purchase", "a", "T1", 20, "USD")
    ]
    assert map_ga4("refund", [{"item_id": "a", "item_refund_in_usd": 8}]) == [("refund", "a", "T1", 8, "USD")]
    assert map_ga4("refund", [], yen, refund_value=900, refund_value_in_usd=6) == [
        ("refund", "", "T1", 6, "USD")
    ]
    assert map_ga4("remove_from_cart", [item]) == [("cart_remove", "a", None, None, None)]
    assert map_ga4("select_item", [item], {"recommendation_id": "r"}) == [("view", "a", None, None, None)]
    assert map_ga4("select_item", [item]) == []


@pytest.mark.parametrize(
    ("action", "entities", "expected"),
    [
        ("list_click", {"product": {"id": "a", "creative_id": "r"}}, ("view", "a", None, None, None)),
        ("remove_from_cart", {"product": {"id": "a"}}, ("cart_remove", "a", None, None, None)),
        (
            "transaction",
            {"product": {"id": "a", "price": 4}, "transaction": {"transaction_id": "t", "currency": "GBP"}},
            ("purchase", "a", "t", 4, "GBP"),
        ),
        (
            "refund",
            {"refund": {"transaction_id": "t", "currency": "GBP", "refund_amount": 3}},
            ("refund", "", "t", 3, "GBP"),
        ),
    ],
)
def test_snowplow_preset_keeps_cart_and_order_events(action, entities, expected):
    event = {
        "domain_userid": "d",
        "derived_tstamp": T,
        "unstruct_event": {"data": {"data": {"type": action}}},
    }
    schema = "iglu:com.snowplowanalytics.snowplow.ecommerce/{}/jsonschema/1-0-0".format
    nested = {
        "contexts": {"data": [{"schema": schema(name), "data": data} for name, data in entities.items()]}
    }
    column = "contexts_com_snowplowanalytics_snowplow_ecommerce_{}_1".format
    for contexts in (nested, {column(name): [data] for name, data in entities.items()}):
        assert get_amounts(map_clicks(event | contexts, format="snowplow")) == [expected]
