from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick import CatalogEntry, Recommender, Rules, UserError
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.serving.request import RecommendationRequest
from nextclick.settings import load_settings
from nextclick_streams.events import Click
from tests.app.sample_data import (
    CATEGORIES,
    DAY,
    ITEMS,
    MINUTE,
    START,
    get_item_ids,
    get_item_numbers,
    make_click_history,
    make_clicks,
    train_recommender,
)

# Known items, an empty session, and only unknown items: covers the model path and both fallbacks.
SESSIONS = [["i0", "i4"], [], ["nobody-knows", "this"]]


@pytest.fixture(scope="module")
def trained_recommender():
    return train_recommender()


def test_untrained_recommender_returns_empty_then_catalog_fallback():
    recommender = Recommender(model="popular")
    assert recommender.recommend([]) == []
    recommender.upsert_items(ITEMS)
    response = recommender.recommend(["i0"], 5)
    assert get_item_ids(response) == ["i1", "i2", "i3", "i4", "i5"]
    assert all(item.reason.startswith("fallback") for item in response)


@pytest.mark.parametrize("session", SESSIONS[1:])
def test_uninformative_session_gets_labelled_bestsellers(trained_recommender, session):
    response = trained_recommender.recommend(session, 2, rules={"exclude": "seen"})
    assert set(get_item_ids(response)) == {"i0", "i1"}
    assert all(item.reason.startswith("fallback") for item in response)


@pytest.mark.parametrize("session", SESSIONS)
def test_k_above_catalog_size_returns_unique_items_by_descending_score(trained_recommender, session):
    response = trained_recommender.recommend(session, 1000, rules={"exclude": "seen"})
    assert sorted(get_item_ids(response)) == sorted({item["item_id"] for item in ITEMS} - set(session))
    assert [item.score for item in response] == sorted((item.score for item in response), reverse=True)


def test_recommend_changes_no_state(trained_recommender):
    def serialize_state():
        runtime = trained_recommender._runtime
        return (
            runtime.learner.version.to_bytes(),
            runtime.worker.sessionizer.dump_state(),
            runtime.worker.catalog.to_bytes(),
        )

    before = serialize_state()
    for session in SESSIONS:
        trained_recommender.recommend(session, 50, visitor_id="stranger", rules={"max_per": {"brand": 1}})
    assert serialize_state() == before


@pytest.mark.parametrize("model", ["neighbours", "hybrid"])
def test_new_item_is_recommended_after_fifty_sessions(model):
    recommender = train_recommender(model)
    assert "new" not in get_item_ids(recommender.recommend(["i7"]))
    for n in range(50):
        recommender.observe(make_clicks(f"fan{n}", ["i7", "new"], START + DAY + n * MINUTE))
    recommender.close_sessions()
    assert "new" in get_item_ids(recommender.recommend(["i7"], 3))


@pytest.mark.parametrize("model", ["neighbours", "repeat", "popular"])
@pytest.mark.parametrize("session", SESSIONS)
def test_availability_changes_apply_immediately(model, session):
    recommender = train_recommender(model)
    before = get_item_ids(recommender.recommend(session, 10))
    recommender.upsert_items({"item_id": before[0], "available": False})
    during = get_item_ids(recommender.recommend(session, 10))
    assert before[0] not in during and len(during) == 10
    recommender.upsert_items({"item_id": before[0], "available": True})
    assert get_item_ids(recommender.recommend(session, 10)) == before


def test_unavailable_items_are_excluded_from_click_responses_and_fallback():
    recommender = train_recommender(k=50, exclude="none")
    recommender.upsert_items([CatalogEntry("i0", available=False), CatalogEntry("i25", deleted=True)])
    (response,) = recommender.observe(make_clicks("late", ["i0"], START + DAY))
    assert sorted(get_item_numbers(response.items)) == [n for n in range(1, 30) if n != 25]


def test_rules_apply_to_out_of_vocabulary_session_items():
    recommender = Recommender(model="repeat", exclude="none")
    recommender.observe(make_click_history())
    recommender.observe(make_clicks("v", ["fresh"], START + DAY))
    assert get_item_ids(recommender.recommend(k=1, visitor_id="v")) == ["fresh"]
    for rules in ({"blocked": ["fresh"]}, {"only": {"brand": "acme"}}, {"only": {"item_id": "i1"}}):
        assert "fresh" not in get_item_ids(recommender.recommend(visitor_id="v", rules=rules))
    recommender.upsert_items({"item_id": "fresh", "available": False})
    assert "fresh" not in get_item_ids(recommender.recommend(visitor_id="v"))


def test_clicks_count_before_entry_and_patterns_expire_after_category_change():
    recommender = Recommender(model="popular", window="1d")
    for n in range(3):
        recommender.observe(make_clicks(f"early{n}", ["i0", "i1", "i2", "i0"], START))
    recommender.close_sessions()
    assert get_item_ids(recommender.recommend([], 1)) == ["i0"]
    recommender.upsert_items(ITEMS)
    assert recommender.patterns("category") == []

    for n in range(3):
        recommender.observe(make_clicks(f"later{n}", ["i0", "i1", "i2", "i0"], START + MINUTE))
    recommender.close_sessions()
    (pattern,) = recommender.patterns("category")
    assert (pattern.support, {value for edge in pattern.edges for value in edge}) == (3, set(CATEGORIES))

    recommender.upsert_items({"item_id": "i1", "attributes": {"category": "gloves"}})
    assert get_item_ids(recommender.recommend([], rules={"only": {"category": "gloves"}})) == ["i1"]
    for n in range(12):
        recommender.observe(make_clicks(f"last{n}", ["i0"], START + n * DAY // 4))
    recommender.close_sessions()
    assert recommender.patterns("category", compact_only=False) == []


@pytest.mark.parametrize("session", SESSIONS)
def test_narrow_filter_shortens_list(trained_recommender, session):
    rules = Rules(only={"category": "hats", "brand": "zenith"}, at_least={"price": 60})
    assert sorted(get_item_numbers(trained_recommender.recommend(session, 20, rules=rules))) == [
        11,
        17,
        23,
        29,
    ]
    assert trained_recommender.recommend(session, rules={"only": {"category": "sofas"}}) == []


@pytest.mark.parametrize(("exclude", "excluded"), [("none", set()), ("current", {4}), ("seen", {0, 4})])
def test_exclude_rule_removes_session_items(trained_recommender, exclude, excluded):
    assert (
        set(range(30))
        - set(get_item_numbers(trained_recommender.recommend(["i0", "i4"], 30, rules={"exclude": exclude})))
        == excluded
    )


def test_exclude_bought_persists_across_sessions():
    recommender = train_recommender(k=30, rules={"exclude_bought": True})
    recommender.observe(make_clicks("buyer", ["i3"], START + DAY, type="purchase"))
    assert "i3" not in get_item_ids(
        recommender.observe(make_clicks("buyer", ["i2"], START + DAY + MINUTE))[0].items
    )
    recommender.close_sessions()
    assert "i3" not in get_item_ids(recommender.recommend(visitor_id="buyer"))
    assert "i3" not in get_item_ids(
        recommender.observe(make_clicks("buyer", ["i2"], START + 2 * DAY))[0].items
    )
    assert "i3" in get_item_ids(recommender.recommend(visitor_id="somebody-else"))


def test_request_cannot_relax_configured_rules():
    recommender = train_recommender(
        rules={"only": {"brand": "acme"}, "blocked": ["i2"], "max_per": {"category": 2}}
    )
    request_rules = {"only": {"brand": ["acme", "zenith"]}, "blocked": [], "max_per": {"category": 9}}
    found = get_item_numbers(recommender.recommend(["i1"], rules=request_rules))
    assert len(found) == 6 and 2 not in found and all(n % 2 == 0 for n in found)


def test_rules_match_multi_values_and_coerce_ids_and_amounts():
    recommender = Recommender(model="popular")
    recommender.upsert_items(
        [
            {"item_id": 7, "tags": ["sale", "red"], "price": "19,99 €", "shelf": 3},
            {"item_id": "007", "tags": ["red"], "price": 5, "shelf": "03"},
            {"item_id": "bare"},
        ]
    )

    def recommend_ids(**rules):
        return get_item_ids(recommender.recommend(rules=rules))

    assert recommend_ids(only={"tags": "red"}) == ["7", "007"]
    assert recommend_ids(without={"tags": "sale"}) == recommend_ids(blocked=[7]) == ["007", "bare"]
    assert recommend_ids(max_per={"tags": 1}) == ["7", "bare"]
    assert recommend_ids(at_least={"price": 19}) == recommend_ids(only={"shelf": 3}) == ["7"]
    assert recommend_ids(at_most={"price": 19}) == ["007"]


def test_attribute_typo_is_rejected_but_unknown_attribute_is_accepted(trained_recommender):
    with pytest.raises(UserError, match="did you mean 'brand'"):
        trained_recommender.recommend(["i0"], rules={"without": {"brnad": "acme"}})
    assert trained_recommender.recommend(
        ["i0"], rules={"without": {"recalled": True}}
    ) == trained_recommender.recommend(["i0"])


@given(
    session=st.lists(st.sampled_from([f"i{n}" for n in range(32)]), max_size=6),
    k=st.integers(1, 35),
    categories=st.lists(st.sampled_from(CATEGORIES), min_size=1),
    blocked=st.lists(st.integers(0, 29), max_size=10),
    at_most=st.integers(0, 300),
    per_brand=st.integers(1, 16),
)
def test_combined_rules_hold_with_maximal_list_length(
    trained_recommender, session, k, categories, blocked, at_most, per_brand
):
    rules = Rules(
        exclude="seen",
        only={"category": categories},
        blocked=tuple(f"i{n}" for n in blocked),
        at_most={"price": at_most},
        max_per={"brand": per_brand},
    )
    eligible = {n for n in range(30) if CATEGORIES[n % 3] in categories and 10 * n <= at_most}
    eligible -= {*blocked, *(int(item[1:]) for item in session)}
    found = get_item_numbers(trained_recommender.recommend(session, k, rules=rules))
    assert len(found) == len(set(found)) and set(found) <= eligible
    assert all(count <= per_brand for count in Counter(n % 2 for n in found).values())
    assert len(found) == min(
        k, sum(min(count, per_brand) for count in Counter(n % 2 for n in eligible).values())
    )


@pytest.mark.parametrize("rules", [{"exclude": "seen"}, {"max_per": {"category": 2}}])
def test_batched_and_single_recommendations_are_equal(rules):
    runtime = train_recommender(k=5, rules=rules)._runtime
    prefixes, _ = runtime.worker.sessionizer.add_clicks([Click(**click) for click in make_click_history(8)])
    alone = [
        runtime.worker.engine.recommend_for_clicks(runtime.learner.version, [prefix])[0]
        for prefix in prefixes
    ]
    assert runtime.worker.engine.recommend_for_clicks(runtime.learner.version, prefixes) == alone


def test_filters_stay_correct_under_item_churn_and_index_reuse():
    runtime = EmbeddedRuntime(
        load_settings(model="popular", window="1h", k=500, rules={"only": {"kind": "good"}})
    )
    for day in range(12):
        names = [f"{day}-{n}" for n in range(200)]
        entries = [
            CatalogEntry(name, {"kind": "good" if (n + day) % 2 else "bad"}) for n, name in enumerate(names)
        ]
        runtime.worker.catalog.upsert_entries(
            [*(CatalogEntry(f"{day - 1}-{n}", deleted=True) for n in range(200)), *entries]
        )
        runtime.process_clicks([Click(name, START + day * DAY, f"v{day}") for name in names[:100]])
        runtime.close_sessions()
        good = {entry.item_id for entry in entries if entry.attributes["kind"] == "good"}
        assert set(get_item_ids(runtime.recommend_batch([RecommendationRequest()])[0].items)) == good
    assert len(runtime.learner.version.item_ids) < 12 * 100


def test_is_excluded_reports_targets_filtered_by_rules():
    recommender = train_recommender(
        rules={"blocked": ["i2"], "without": {"category": "socks"}, "exclude_bought": True}
    )
    recommender.upsert_items({"item_id": "i3", "available": False})
    excludes = recommender._runtime.worker.engine.is_excluded
    assert [n for n in range(10) if excludes(f"i{n}", ["i0", "i5"], ["i6"])] == [1, 2, 3, 4, 5, 6, 7]
