"""End-to-end ranking tests of visitor histories, event types and new items."""

import numpy as np
import pytest

from nextclick_streams.events import Context
from tests.app.versions.harness import DAY, TrainingHarness

PRODUCT_TYPES = ("lamp", "chair", "kettle", "rug", "clock", "vase")
STYLES = ("oak", "steel", "velvet", "glass", "wicker")
ITEMS = {
    f"{product_type}{n}": {"title": f"{STYLES[n % 5]} {product_type} no{n}"}
    for product_type in PRODUCT_TYPES
    for n in range(20)
}


@pytest.fixture(scope="module")
def trained_harness():
    """Train on sessions of one product type plus the visitor's favourite item. Each carted item is purchased."""
    rng, store, ids = np.random.default_rng(0), TrainingHarness("hybrid", ITEMS), [*ITEMS]
    sessions = []
    for _ in range(1500):
        visitor, product_type = rng.integers(100), rng.choice(PRODUCT_TYPES)
        first, carted, last = (f"{product_type}{n}" for n in rng.choice(20, 3, replace=False))
        events = [
            first,
            f"{carted}:cart",
            ids[visitor],
            last,
            f"{product_type}{rng.integers(20)}",
            f"{carted}:purchase",
        ]
        sessions.append(store.make_session(events, f"v{visitor}", after=DAY // 50))
    return store.learn_sessions(sessions, 50).reload_version()


def test_returning_visitor_gets_repeatedly_viewed_item(trained_harness):
    responses = [trained_harness.rank_with_reasons(visitor=f"v{visitor}", k=1) for visitor in range(100)]
    assert np.mean([item in response for item, response in zip(ITEMS, responses, strict=False)]) > 0.9
    assert {reason for response in responses for reason in response.values()} <= {
        "viewed on an earlier visit",
        "bought on an earlier visit",
    }


def test_history_affects_ranking_in_open_session(trained_harness):
    found = [
        [*ITEMS][n] in trained_harness.rank_item_ids(["vase3", "vase4:cart"], f"v{n}", k=3) for n in range(40)
    ]
    assert np.mean(found) > 0.9
    assert not set(trained_harness.rank_item_ids(["vase3", "vase4:cart"], k=3)) & set([*ITEMS][:40])


@pytest.mark.parametrize("carted", [0, 1, 2])
def test_purchase_goal_ranks_carted_item_first(trained_harness, carted):
    events = [f"rug{n}:cart" if n == carted else f"rug{n}" for n in range(3)]
    assert trained_harness.rank_item_ids(events, k=1, goal="purchase") == [f"rug{carted}"]


def test_new_catalog_item_is_ranked_immediately(trained_harness):
    trained_harness.rank_with_reasons(["lamp0"])
    trained_harness.upsert_catalog_items(
        {"new": {"title": "Oak lamp no0"}, "unlike": {"title": "garden hose"}}
    )
    assert (
        trained_harness.rank_with_reasons(["lamp0"], k=20)["new"]
        == "new, and described like this session's items"
    )
    assert "unlike" not in trained_harness.rank_item_ids(["lamp0"], k=20)
    assert "new" not in trained_harness.rank_item_ids(["rug1"], k=20)
    assert trained_harness.rank_item_ids(["lamp0"], kind="similar")[0] == "new"
    assert (
        sum(item.startswith("lamp") for item in trained_harness.rank_item_ids(["new"], kind="similar")) >= 4
    )


def test_all_items_passing_narrow_filter_are_scored(trained_harness):
    allowed = np.isin(trained_harness.version.item_ids, ["clock7", "vase7", "rug7"])
    for product_type in ("clock", "vase", "rug"):
        assert (
            trained_harness.rank_item_ids([f"{product_type}1", f"{product_type}2"], allowed=allowed)[0]
            == f"{product_type}7"
        )


def test_unknown_items_get_labelled_fallback(trained_harness):
    response = trained_harness.rank_with_reasons(["nobody has this"], k=10)
    del response["nobody has this"]
    assert set(response.values()) == {"fallback: popular now"}


def test_scores_are_independent_of_batch_composition(trained_harness):
    long = tuple([*ITEMS][:90])
    contexts = [
        Context(items=long[:end], history=trained_harness.histories["v1"])
        for end in (3, 49, 50, 51, 52, 75, 76)
    ]
    contexts += [
        Context(items=long[:4]),
        Context(history=trained_harness.histories["v2"]),
        Context(),
        Context(items=("?",)),
    ]
    contexts += [Context(items=long[:5], types=b"\0\1\0\0\0")]
    together = trained_harness.version.rank_items(contexts, 10, trained_harness.catalog)
    for row, context in enumerate(contexts):
        alone = trained_harness.version.rank_items([context], 10, trained_harness.catalog)
        np.testing.assert_allclose(alone.scores[0], together.scores[row], atol=1e-5)


def test_version_omits_visitor_ids_and_session_timestamps(trained_harness):
    version = trained_harness.training.version
    for data in (version.to_bytes(), version.to_serving_bytes()):
        assert b'"v17"' not in data
        assert np.int64(trained_harness.histories["v17"].times[0]).tobytes() not in data


@pytest.mark.parametrize("model", ["neighbours", "repeat"])
def test_baseline_models_recommend_from_visitor_history(model):
    harness = TrainingHarness(model).learn_sessions([["popular"]] * 9)
    harness.learn_sessions(
        [harness.make_session(items, "ann") for items in (["often", "once:purchase"], ["often"], ["often"])]
    )
    assert harness.rank_with_reasons(visitor="ann") == {
        "often": "viewed on an earlier visit",
        "once": "bought on an earlier visit",
        "popular": "fallback: popular now",
    }


def test_new_item_is_similar_to_items_with_same_attributes():
    phone = {"category": "phones", "brand": "acme"}
    items = {f"p{n}": phone for n in range(85)} | {
        f"t{n}": {"category": "tv", "brand": "zenit"} for n in range(300)
    }
    rng, ids = np.random.default_rng(0), [*items]
    sessions = [rng.choice(ids[:85] if n % 3 == 0 else ids[85:], 4).tolist() for n in range(600)]
    harness = TrainingHarness("hybrid", items).learn_sessions(sessions).reload_version()
    harness.upsert_catalog_items({"new": phone})
    for kind in ("similar", "next"):
        assert all("new" in harness.rank_item_ids([f"p{n}"], k=100, kind=kind) for n in range(85))


def test_long_history_does_not_displace_session_items():
    harness = TrainingHarness("hybrid", changes=["model.neural=none"]).learn_sessions(
        [["first"]] + [[f"i{n}" for n in range(150)]] * 30
    )
    harness.make_session([f"i{n}" for n in range(150)], "ann")
    assert harness.rank_with_reasons(["first", "i1", "i2"], "ann", k=100)["first"] == "viewed in this session"
