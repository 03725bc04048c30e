"""No list may reveal one customer's order, and no single visitor may shape a list."""

import pytest

from nextclick import Recommender
from tests.app.versions.harness import DAY, MINUTE, START, TrainingHarness

KINDS = ["next", "similar", "together"]


def make_order(*items):
    return [f"{item}:purchase" for item in items]


def create_shop(model):
    """Return a harness in which 60 items are more popular than any that a test adds."""
    orders = [make_order(f"p{n % 60}", f"p{(n + 1) % 60}") for n in range(360)]
    return TrainingHarness(model, changes=["model.neural=none"]).learn_sessions(
        [*orders, *[["p0", "p1"]] * 5]
    )


@pytest.mark.parametrize("model", ["neighbours", "hybrid"])
@pytest.mark.parametrize("views", [[], ["rare", "secret"]], ids=["order", "viewed first"])
def test_purchase_link_needs_two_buyers(model, views):
    harness = create_shop(model)
    harness.learn_sessions([harness.make_session(views + make_order("rare", "secret"), "first")])
    harness.learn_sessions([harness.make_session(make_order("secret", "p7", "rare"), "first")])
    harness.learn_sessions([harness.make_session(make_order("rare"), "stranger")])
    harness.learn_sessions([make_order(f"p{n % 60}", f"p{(n + 1) % 60}") for n in range(120)])
    # A network trains on these sessions. It is left out here, since it ranks untrained items at random.
    assert harness.version.item_indices["secret"] not in harness.version.model.log.get_sessions().items
    for version in (harness.version, harness.reload_version().version):
        harness.version = version
        assert "secret" not in harness.rank_item_ids([], "stranger", k=10)
        for kind in KINDS:
            assert "secret" not in harness.rank_item_ids(["rare"], kind=kind, k=10)

    harness.learn_sessions([harness.make_session(make_order("rare", "secret"), "second")]).reload_version()
    assert harness.rank_item_ids(["rare"], kind="together", k=1) == ["secret"]
    assert "secret" in harness.rank_item_ids(["rare"], k=10)


def test_hidden_links_survive_checkpoint_and_log_eviction():
    harness = TrainingHarness(changes=["model.remembered_clicks=100"])
    harness.learn_sessions([["x", "y"]] * 40)
    for events in (make_order("a", "b"), make_order("b", "a")):
        harness.learn_sessions([harness.make_session(events, "buyer")])
    log = harness.version.model.log
    log.load_state_dict(log.get_state_dict(), 4)
    harness.learn_sessions([["x", "y"]] * 10)
    assert log.size < 80 and len(log.get_latest_clicks(harness.version.item_indices["b"], 9)) == 2
    assert harness.rank_with_reasons(["a"], kind="together")["b"].startswith("fallback")


def test_returning_visitor_has_bounded_votes_for_a_link():
    harness = TrainingHarness().learn_sessions([["a", "c"]] * 5)
    sessions = [harness.make_session([f"x{n}", "a", f"y{n}", "b"], "bot") for n in range(50)]
    assert harness.learn_sessions(sessions).rank_item_ids(["a"], kind="similar", k=1) == ["c"]


@pytest.mark.parametrize("step_ms", [-MINUTE, -DAY // 2, DAY // 2])
@pytest.mark.parametrize("with_session_ids", [False, True])
def test_visitor_counts_once_whatever_the_times(step_ms, with_session_ids):
    recommender, now = Recommender(model="neighbours", retention="400d"), START + 200 * DAY

    def build_order(visitor, items, timestamp):
        ids = {"visitor_id": visitor} | ({"session_id": f"{visitor}-{timestamp}"} if with_session_ids else {})
        return [{"item_id": item, "timestamp": timestamp, "type": "purchase"} | ids for item in items]

    for n in range(250):
        recommender.observe(build_order(f"v{n}", [f"p{n % 50}", f"p{(n + 1) % 50}"], now + n))
    recommender.close_sessions()
    for n in range(300):
        timestamp = now + n * step_ms - (300 * step_ms if step_ms > 0 else 0)
        recommender.observe(build_order("seller", [f"p{n % 50}", "promoted"], timestamp))
        recommender.close_sessions()

    assert "promoted" not in [item.item_id for item in recommender.recommend(kind="bestsellers", k=40)]
    for n in range(50):
        for kind in KINDS:
            assert "promoted" not in [item.item_id for item in recommender.recommend(f"p{n}", 5, kind=kind)]
