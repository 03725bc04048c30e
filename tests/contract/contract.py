"""Contract tests for all runtimes. A test class inherits `RuntimeContract` and defines a `runtime` fixture."""

from collections import Counter
from typing import Protocol

import pytest

START, MINUTE, DAY = 1_700_000_000_000, 60_000, 86_400_000
SETTINGS = {"model": "neighbours", "set": ['rules.blocked=["i9"]']}
CATEGORIES = ("shoes", "socks", "hats")
# i20 to i23 receive clicks, but are not in the feed.
FEED = [
    {"item_id": f"i{n}", "category": CATEGORIES[n % 3], "brand": ("acme", "zenith")[n % 2]} for n in range(20)
]
VISITOR_COUNT = 60


class RuntimeDriver(Protocol):
    """Drives one runtime, started with `SETTINGS`. Events and responses are plain dicts."""

    def replay_events(self, feed, clicks):
        """Send `feed`, then `clicks`.

        Return the recommendations once all sessions are learned and the version is served.
        """

    def update_items(self, entries, partial=False):
        """Upsert `entries`, and return once responses reflect them."""

    def get_item(self, item_id):
        """Return the `attributes` and `available` fields of `item_id`."""

    def recommend_items(self, **request):
        """Return the items for `request`, a body of POST /recommendations."""

    def get_pattern_supports(self):
        """Return the support of each frequent `category` pattern, keyed by its sorted edges."""


def make_clicks(visitor, items, start_ms, interval_ms=20_000, **fields):
    return [
        {"visitor_id": visitor, "item_id": item, "timestamp": start_ms + interval_ms * n, **fields}
        for n, item in enumerate(items)
    ]


def make_events():
    clicks = []
    for n in range(VISITOR_COUNT):
        first = 3 * (n % 6)
        clicks += make_clicks(
            f"v{n}",
            [f"i{first}", f"i{first + 1}", f"i{first + 2}", f"i{first}", f"i{20 + n % 4}"],
            START + n * MINUTE,
        )
    for n, kind in enumerate(["view", "cart", "purchase"]):
        for buyer in ("ann", "bob"):
            clicks += make_clicks(buyer, ["i4"], START + (5 + n) * MINUTE, type=kind, event_id=f"{buyer}{n}")
    clicks += make_clicks("ann", ["i7"], START + 9 * MINUTE, event_id="ann0")
    clicks += make_clicks("ann", ["i5"], START + 10 * MINUTE)
    clicks += make_clicks(
        "crawler", [f"i{n * n % 20}" for n in range(120)], START + 11 * MINUTE, interval_ms=300
    )
    clicks += make_clicks("reloader", ["i19"] * 150, START + 12 * MINUTE, interval_ms=5000)
    for n in range(2):
        clicks += make_clicks("guest", [f"i{n}"], START + 13 * MINUTE, session_id=f"guest{n}")
    clicks.sort(key=lambda click: click["timestamp"])
    clicks[40:40] = make_clicks("misdated", ["i0"], START + 35 * DAY)
    return clicks


def get_item_ids(items):
    return [item["item_id"] for item in items]


class RuntimeContract:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def responses(cls, runtime):
        return runtime.replay_events(FEED, make_events())

    def test_each_click_gets_one_recommendation_in_visitor_session(self, responses):
        lengths = Counter(response["session_id"] for response in responses)
        assert Counter(lengths.values()) == {5: VISITOR_COUNT, 4: 1, 3: 1, 120: 1, 150: 1, 1: 3}
        assert (
            len({(response["session_id"], response["position"]) for response in responses})
            == len(make_events()) - 1
        )

    def test_recommendation_includes_event_id(self, responses):
        assert [response["event_id"] for response in responses if response["visitor_id"] == "bob"] == [
            "bob0",
            "bob1",
            "bob2",
        ]

    def test_placeholder_visitor_ids_are_anonymous(self, responses, runtime):
        assert [
            response["visitor_id"] for response in responses if response["session_id"].startswith("guest")
        ] == [None] * 2
        assert get_item_ids(runtime.recommend_items(visitor_id="guest")) == get_item_ids(
            runtime.recommend_items()
        )

    def test_patterns_exclude_bots_and_self_loops_despite_future_timestamp(self, runtime):
        assert runtime.get_pattern_supports() == {
            (("hats", "shoes"), ("hats", "socks"), ("shoes", "socks")): VISITOR_COUNT
        }

    def test_recommendations_respect_feed_and_rules(self, responses, runtime):
        lists = [
            *(response["items"] for response in responses),
            runtime.recommend_items(),
            runtime.recommend_items(items=["i2"], k=50),
        ]
        assert {item for items in lists for item in get_item_ids(items)} == set(get_item_ids(FEED)) - {"i9"}

    def test_purchased_items_are_excluded_in_session(self, responses):
        assert "i4" not in get_item_ids(
            [response for response in responses if response["visitor_id"] == "ann"][-1]["items"]
        )

    def test_model_learns_cooccurrence_and_counts_visitor_once(self, runtime):
        assert set(get_item_ids(runtime.recommend_items(items=["i6"], k=2))) == {"i7", "i8"}
        assert "i19" not in get_item_ids(runtime.recommend_items(kind="bestsellers", k=15))

    def test_returning_visitor_gets_history_items(self, runtime):
        assert set(get_item_ids(runtime.recommend_items(visitor_id="v5", k=3))) == {"i15", "i16", "i17"}

    def test_unknown_items_get_labelled_fallback(self, runtime):
        items = runtime.recommend_items(items=["wp-login"], rules={"exclude": "none"})
        assert "wp-login" not in get_item_ids(items) and all(
            item["reason"].startswith("fallback") for item in items
        )

    def test_request_rules_extend_configured_rules(self, runtime):
        rules = {"only": {"category": "shoes"}, "without": {"brand": "acme"}}
        assert sorted(get_item_ids(runtime.recommend_items(items=["i1"], rules=rules))) == ["i15", "i3"]

    def test_partial_update_preserves_availability(self, runtime):
        runtime.update_items([{"item_id": "i13", "stock": 0}, {"item_id": "i14", "deleted": True}])
        runtime.update_items([{"item_id": "i13", "price": 5}], partial=True)
        assert not {"i13", "i14"} & set(get_item_ids(runtime.recommend_items(items=["i12"])))
        item = runtime.get_item("i13")
        assert (item["available"], item["attributes"]["brand"], item["attributes"]["price"]) == (
            False,
            "zenith",
            5,
        )
        runtime.update_items([{"item_id": "i13", "available": True}])
        assert get_item_ids(runtime.recommend_items(items=["i12"], k=1)) == ["i13"]
