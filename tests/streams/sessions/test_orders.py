"""Carts, repeated orders and refunds in the sessionizer."""

import json

import pytest
from msgspec.structs import replace

from nextclick_streams.events import Click, Refund, replace_item_id
from nextclick_streams.sessions import orders
from nextclick_streams.sessions.sessionizer import DAY_MS, Sessionizer

T = 1_700_000_000_000


def build_purchase(item_id, revenue=50.0, order_id="o1", visitor_id="ann", timestamp=T, **fields):
    return Click(
        item_id, timestamp, visitor_id, type="purchase", revenue=revenue, order_id=order_id, **fields
    )


def build_refund(item_id="", revenue=None, order_id="o1", **fields):
    return Click(item_id, T + 9, None, "office", type="refund", revenue=revenue, order_id=order_id, **fields)


def restore_from_snapshot(sessionizer):
    restored = Sessionizer()
    restored.load_state(sessionizer.dump_state())
    return restored


def restore_from_records(sessionizer):
    header, records = sessionizer.drain_changes()
    restored = Sessionizer()
    restored.load_state(header, [record.body for record in records if record.body])
    return restored


@pytest.mark.parametrize("restore", [restore_from_snapshot, restore_from_records])
def test_removed_item_leaves_cart_until_added_again(restore):
    events = [
        ("lamp", "cart"),
        ("rug", "cart"),
        ("lamp", "cart_remove"),
        ("lamp", "view"),
        ("jug", "cart_remove"),
    ]
    sessionizer = Sessionizer()
    batch = sessionizer.add_events(
        [Click(item, T + n, "ann", type=kind) for n, (item, kind) in enumerate(events)]
    )
    assert [prefix.cart for prefix in batch.prefixes] == [("lamp",), ("lamp", "rug"), ("rug",)]
    sessionizer = restore(sessionizer)
    assert sessionizer.get_context("ann").cart == ("rug",)
    assert sessionizer.add_events([Click("lamp", T + 9, "ann", type="cart")]).prefixes[0].cart == (
        "lamp",
        "rug",
    )


@pytest.mark.parametrize("restore", [restore_from_snapshot, restore_from_records])
def test_order_counts_once_across_restarts_days_and_devices(restore):
    sessionizer, order = Sessionizer(), [build_purchase("lamp"), build_purchase("rug")]
    assert len(sessionizer.add_events(order * 2).prefixes) == 2
    sessionizer, later = restore(sessionizer), T + 9 * DAY_MS
    sessionizer.add_events([Click("x", later, "bob"), Click("x", later, "eve")])
    resent = [replace(click, timestamp=later, visitor_id="phone") for click in order]
    batch = sessionizer.add_events([*resent, build_purchase("lamp", order_id="o2", timestamp=later)])
    assert [prefix.click.order_id for prefix in batch.prefixes] == ["o2"]
    assert sessionizer.counters["repeated_order_lines"] == 4


def test_orders_numbered_per_customer_stay_distinct():
    clicks = [build_purchase("lamp", order_id="1", visitor_id=name, user_id=name) for name in ("ann", "bob")]
    assert [prefix.click for prefix in Sessionizer().add_events(clicks * 2).prefixes] == clicks


def test_two_aliases_of_one_item_stay_distinct_order_lines():
    lines = [replace_item_id(build_purchase(sku), "tray") for sku in ("tray-s", "tray-l")]
    assert len(Sessionizer().add_events(lines * 2).prefixes) == 2


@pytest.mark.parametrize(
    ("refunds", "expected"),
    [
        ([build_refund()] * 2, [("lamp", 60), ("rug", 20)]),
        ([build_refund("rug")] * 2, [("rug", 20)]),
        ([build_refund("lamp", 45)] * 3, [("lamp", 45), ("lamp", 15)]),
        ([build_refund("", 40)], [("lamp", 30), ("rug", 10)]),
        ([build_refund("rug", 3000, currency="JPY")], [("rug", 20)]),
        ([build_refund("jug", 5), build_refund(order_id="unknown")], []),
    ],
)
def test_refund_reverses_at_most_what_was_paid(refunds, expected):
    sessionizer = Sessionizer()
    common = {"currency": "USD", "recommendation_id": "r"}
    sessionizer.add_events([build_purchase("lamp", 60, **common), build_purchase("rug", 20, **common)])
    batch = sessionizer.add_events(refunds)
    assert not batch.prefixes
    assert batch.refunds == [Refund("ann", T + 9, item, amount, "USD", T, "r") for item, amount in expected]


def test_refund_of_unknown_order_keeps_its_own_amount():
    refund = Click("lamp", T, "ann", type="refund", revenue=5.0)
    assert Sessionizer().add_events([refund]).refunds == [Refund("ann", T, "lamp", 5.0, None)]


def test_oldest_orders_are_evicted_at_line_limit(monkeypatch):
    monkeypatch.setattr(orders, "MAX_ORDER_LINES", 3)
    sessionizer = Sessionizer()
    sessionizer.add_events([build_purchase("lamp", order_id=f"o{n}") for n in range(9)])
    assert [order["order_id"] for order in sessionizer.get_visitor_data("ann")["orders"]] == [
        "o6",
        "o7",
        "o8",
    ]


def test_visitor_data_lists_what_deletion_removes():
    sessionizer = Sessionizer()
    sessionizer.add_events([Click("mug", T, "ann-phone", "s1"), build_purchase("lamp", 5, "bob-1", "bob")])
    sessionizer.close_all_sessions()
    sessionizer.add_events([build_purchase("rug", 80, "ann-1", "ann-phone", T + DAY_MS, user_id="ann")])
    data = json.loads(json.dumps(sessionizer.get_visitor_data("ann")))
    assert [visitor["id"] for visitor in data["visitors"]] == ["ann", "ann-phone"]
    assert data["visitors"][0]["history"] == [{"item_id": "mug", "type": "view", "timestamp": T}]
    assert [session["open"] for session in data["sessions"]] == [True, False]
    assert [(order["order_id"], order["lines"][0]["revenue"]) for order in data["orders"]] == [("ann-1", 80)]
    sessionizer.delete_visitor("ann")
    assert not any(sessionizer.get_visitor_data("ann").values())
    assert b"ann" not in sessionizer.dump_state() and sessionizer.get_visitor_data("bob")["orders"]


def test_deletion_finds_records_after_index_rebuilds():
    sessionizer = Sessionizer()
    sessionizer.drain_changes()  # enables the indexes
    sessionizer.add_events(
        [build_purchase("a", 1, f"o{n}", f"v{n % 1100}x", T + n, session_id=f"s{n}") for n in range(2200)]
    )
    sessionizer.advance_time(T + DAY_MS)
    assert set(sessionizer.delete_visitor("v7x")) == {"s7", "s1107"}
    assert b'"v7x"' not in sessionizer.dump_state()


def test_format_2_state_opens_with_its_cart_and_history():
    session = ["s", "ann", "s", T + 9, T + 9, T, 1, 0, ["rug"], ["lamp"], "AQ==", [T + 9], 2, None, False]
    visitor = [T + 9, [], ["r", "s"], ["lamp"], [["lamp"], "Ag==", [T]], None, False, []]
    state = {
        "format": 2,
        "clock": [T, 1, T + 9, T, 0, 0],
        "next_sweep": T,
        "counters": {"clicks": 2},
        "events": {},
    }
    state |= {
        "open": [[["", "ann"], session]],
        "visitors": {"ann": visitor},
        "zero": {"named": 2, "crowded": True},
    }
    sessionizer = Sessionizer()
    sessionizer.load_state(json.dumps(state).encode())
    context = sessionizer.get_context("ann")
    assert (context.cart, context.bought, context.history.items) == (("rug",), ("lamp",), ("lamp",))
    sessionizer.add_events([Click("rug", T + 10, "ann", type="cart_remove")])
    assert sessionizer.get_context("ann").cart == ()
