"""Tests of popularity counting, its decay, and the reasons derived from it."""

import pytest

from tests.app.versions.harness import DAY, TrainingHarness

BACKGROUND_SESSIONS = [["a", "c"]] * 6 + [["d"]] * 10


def test_popularity_decays_with_time():
    harness = TrainingHarness().learn_sessions([["old"]] * 3000, 1000)
    harness.now += 180 * DAY
    assert harness.learn_sessions([["new"]] * 2000, 1000).rank_with_reasons() == {
        "new": "fallback: popular now",
        "old": "fallback: viewed in this shop",
    }


def test_popularity_decays_with_clicks_at_constant_time():
    harness = TrainingHarness()
    sessions = [
        harness.make_session([f"{name}{index}" for index in range(50)], after=0)
        for name in "x" * 2000 + "y" * 1200
    ]
    assert harness.learn_sessions(sessions, 1000).rank_item_ids(k=1)[0].startswith("y")


@pytest.mark.parametrize("sessions", [1, 40])
def test_repeated_views_by_one_visitor_count_once(sessions):
    harness = TrainingHarness().learn_sessions(BACKGROUND_SESSIONS)
    harness.learn_sessions([harness.make_session(["r"] * 200, "robot") for _ in range(sessions)])
    assert harness.rank_item_ids(kind="bestsellers") == ["d", "a", "c", "r"]
    assert harness.version.visitor_counts[harness.version.item_indices["r"]] <= 1.001


@pytest.mark.parametrize("model", ["neighbours", "hybrid", "cspm"])
@pytest.mark.parametrize(("sessions", "turns"), [(1, 100), (100, 1), (20, 20)])
def test_alternating_views_by_one_visitor_count_once(model, sessions, turns):
    harness = TrainingHarness(model).learn_sessions(
        [*[["a", "c"], ["b", "e"]] * 20, *([f"x{n % 30}", f"y{n % 30}"] for n in range(300))]
    )
    harness.learn_sessions([harness.make_session(["a", "b"] * turns, "robot") for _ in range(sessions)])
    assert next(item for item in harness.rank_item_ids(["a"]) if item != "a") == "c"
    assert harness.version.model.log.size <= 680 + 7


def test_single_visitor_item_is_not_labelled_popular():
    harness = TrainingHarness(items={"listed": {}}).learn_sessions([["often"]] * 3 + [["once"]])
    assert harness.rank_with_reasons() == {
        "often": "fallback: popular now",
        "once": "fallback: viewed in this shop",
        "listed": "fallback: in the catalogue",
    }
    assert harness.rank_with_reasons(kind="bestsellers")["once"] == "fallback: viewed in this shop"


def test_bestsellers_rank_by_purchases_with_view_fallback():
    harness = TrainingHarness().learn_sessions([["viewed"]] * 9 + [["sold"]] * 3)
    assert harness.rank_with_reasons(kind="bestsellers", k=1) == {"viewed": "among the most viewed"}
    harness.learn_sessions([["sold", "sold:purchase"]])
    assert harness.rank_with_reasons(kind="bestsellers") == {
        "sold": "among the most bought",
        "viewed": "fallback: popular now",
    }


def test_trending_ranks_by_growth_over_item_baseline():
    harness = TrainingHarness()
    for day in range(30):
        harness.now += DAY
        harness.learn_sessions([["steady"]] * 20 + [["rising"]] * (8 if day > 27 else 1))
    assert harness.rank_with_reasons(kind="trending") == {
        "rising": "viewed more than usual",
        "steady": "fallback: popular now",
    }


def test_together_ranks_by_purchases_and_excludes_request_items():
    harness = TrainingHarness().learn_sessions(
        [["tent", "other tent"]] * 20 + [["tent:purchase", "pegs:purchase"]] * 3
    )
    assert [*harness.rank_with_reasons(["tent"], kind="together").items()] == [
        ("pegs", "bought together with these items"),
        ("other tent", "viewed in similar sessions"),
    ]


def test_order_only_data_yields_purchase_reasons():
    harness = TrainingHarness().learn_sessions([["tent:purchase", "pegs:purchase"]] * 3 + [["rope:purchase"]])
    assert harness.rank_with_reasons(["tent"], kind="similar") == {
        "pegs": "bought in similar sessions",
        "rope": "fallback: bought in this shop",
    }
