import numpy as np
import pytest

from nextclick.catalog.catalog import Catalog
from nextclick.learning.mining import MiningStage
from nextclick.settings import Settings
from nextclick_miner.drift.formatting import format_details
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.events import CART, PURCHASE, VIEW, CatalogEntry, Session

CATEGORIES = ["boots", "coats", "hats", "socks", "tents", "vests"]


class MiningHarness:
    """A catalogue and its miner. Item n has category n % 6 and brand n % 5."""

    def __init__(self, store=None):
        self.catalog, self.session_count, self.random = Catalog(), 0, np.random.default_rng(0)
        self.upsert_items(range(60), CATEGORIES)
        self.mining = MiningStage(Settings(), self.catalog, store)

    def upsert_items(self, item_indices, categories):
        self.catalog.upsert_entries(
            CatalogEntry(
                f"i{n}", {"category": categories[n % 6], "brand": f"b{n % 5}", "title": f"Fine thing {n}"}
            )
            for n in item_indices
        )

    def make_session(self, item_indices, types=(), times=()):
        self.session_count += 1
        end = self.session_count * 40_000
        return Session(
            f"s{self.session_count}",
            f"v{self.session_count}",
            [f"i{n}" for n in item_indices],
            end,
            end,
            bytes(types),
            times,
        )

    def learn_random_sessions(self, count, promoted=0.0):
        """Learn `count` sessions and return the alerts.

        A fraction `promoted` views and purchases item 4, and about 10% end with another purchase.
        """
        sessions = []
        for uniform, item_indices in zip(
            self.random.random(count), self.random.integers(60, size=(count, 4)).tolist(), strict=True
        ):
            if uniform < promoted:
                sessions.append(self.make_session([4, 4], [VIEW, PURCHASE]))
            else:
                sessions.append(
                    self.make_session(item_indices, [VIEW] * 3 + [PURCHASE if uniform > 0.9 else VIEW])
                )
        return self.mining.learn_sessions(sessions, {})

    def get_pattern_edges(self):
        return [pattern.edges for pattern in self.mining.miner.iter_patterns("category")]


def test_view_cart_purchase_is_one_step_and_repeated_view_is_two():
    harness = MiningHarness()
    harness.mining.add_sessions(
        [harness.make_session([0, 0, 0, 1, 2], [VIEW, CART, PURCHASE, VIEW, VIEW]) for _ in range(2)]
    )
    assert harness.get_pattern_edges() == []
    harness.mining.add_sessions(
        [harness.make_session([0, 0, 1, 2], [VIEW, VIEW, CART, VIEW]) for _ in range(2)]
    )
    assert harness.get_pattern_edges() == [[("boots", "boots"), ("boots", "coats"), ("coats", "hats")]]


def test_order_lines_count_as_bought_together_and_form_no_steps():
    harness = MiningHarness()
    orders = [[0, 1, 6, 2], [2, 6, 0, 1]] * 3 + [[0, 2]] * 4
    harness.mining.learn_sessions(
        [harness.make_session(lines, [PURCHASE] * len(lines), (5,) * len(lines)) for lines in orders], {}
    )
    drift = harness.mining.drift
    assert harness.get_pattern_edges() == drift.get_step_history("category").keys == []
    pairs, values = drift.get_step_history("category", "together"), drift.get_value_history("category")
    assert dict(zip(pairs.keys, pairs.counts.sum(1), strict=True)) == {
        ("boots", "coats"): 6,
        ("boots", "hats"): 10,
        ("coats", "hats"): 6,
    }
    assert dict(zip(values.keys, values.counts.sum(1), strict=True)) == {"boots": 16, "coats": 6, "hats": 10}


def test_multi_value_categories_are_mined_in_any_order():
    harness = MiningHarness()
    harness.upsert_items(
        range(60), [["all", name] if name < "hats" else [name, "all"] for name in CATEGORIES]
    )
    harness.mining.add_sessions([harness.make_session([0, 1, 2, 0]) for _ in range(2)])
    assert harness.get_pattern_edges() == [[("boots", "coats"), ("boots", "hats"), ("coats", "hats")]]


def test_alert_reports_items_and_conversion_rate():
    harness = MiningHarness()
    harness.mining.restrict_attributes(["category"])
    [alert] = harness.learn_random_sessions(3_000) + harness.learn_random_sessions(2_000, promoted=0.2)
    assert (alert.kind, alert.value, alert.title) == ("value", "tents", "tents")
    assert (alert.items[0].item_id, alert.items[0].name) == ("i4", "Fine thing 4")
    assert alert.items[0].after > 2 * alert.items[0].before
    assert alert.conversion.rate > alert.conversion.overall > 0.2
    assert "Fine thing 4" in " ".join(format_details(alert))
    assert harness.mining.delete_sessions(alert.examples[:1]) and not harness.mining.delete_sessions(["s1"])


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("new", [["boots", "zips", *CATEGORIES[2:]], [name[::-1] for name in CATEGORIES]])
def test_category_rename_raises_one_alert_and_keeps_history(tmp_path, new, parts):
    store = PatternStore(tmp_path)
    harness = MiningHarness(store)
    alerts = harness.learn_random_sessions(3_000)
    harness.mining.commit_state({})
    harness.mining = MiningStage(Settings(), harness.catalog, store)
    before = harness.mining.drift.get_pattern_history("category")
    for item_indices in np.split(np.arange(60), parts):
        harness.upsert_items(item_indices.tolist(), new)
        alerts += harness.learn_random_sessions(10)
    [alert] = alerts + harness.learn_random_sessions(3_000)
    renamed = dict(zip(CATEGORIES, new, strict=True))
    assert (alert.kind, alert.value) == ("rename", renamed[alert.former_value])
    values = harness.mining.drift.get_value_history("category")
    assert values.keys == sorted(new) and values.counts.sum(axis=1).min() > 3_700
    after = harness.mining.drift.get_pattern_history("category")
    now = {
        frozenset(after.patterns.get_edges(row)): after.counts[row].sum() for row in range(len(after.counts))
    }
    for row in range(len(before.counts)):
        edges = frozenset(tuple(sorted(map(renamed.get, edge))) for edge in before.patterns.get_edges(row))
        assert now[edges] >= before.counts[row].sum()
    store.close()


def test_category_merge_is_not_reported_as_rename():
    harness = MiningHarness()
    harness.learn_random_sessions(3_000)
    harness.upsert_items(range(60), ["boots", "boots", *CATEGORIES[2:]])
    assert {alert.kind for alert in harness.learn_random_sessions(2_000)} <= {"value", "step", "pattern"}
    assert "coats" in harness.mining.drift.get_value_history("category").keys


def test_restricted_store_contains_only_selected_attribute(tmp_path):
    store = PatternStore(tmp_path)
    harness = MiningHarness(store)
    harness.learn_random_sessions(300)
    expected = harness.get_pattern_edges()
    harness.mining.restrict_attributes(["category"])
    harness.mining.commit_state({})
    harness.mining = MiningStage(Settings(), harness.catalog, store)
    assert harness.mining.miner.attributes == harness.mining.drift.attributes == ["category"]
    assert harness.get_pattern_edges() == expected != []
    store.close()
