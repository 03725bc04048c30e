"""Tests for diversity, the source rules and `offset`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick import Recommender, Rules
from nextclick.serving.request import RecommendationRequest
from nextclick_streams.events import Context
from tests.app.sample_data import (
    DAY,
    MINUTE,
    START,
    get_item_ids,
    get_item_numbers,
    make_clicks,
    train_recommender,
)

COLOURS = ("red", "green", "pink", "ivory")
OTHER_TITLES = ("Jumbo bag", "Cake stand", "Tea towel")


@pytest.fixture(scope="module")
def recommender():
    return train_recommender()


def recommend_ids(recommender, **options):
    (response,) = recommender._runtime.recommend_batch([RecommendationRequest(**options)])
    return get_item_ids(response.items)


@pytest.mark.parametrize(
    "describe", [lambda title: {"title": title}, lambda title: {"category": title.split()[0]}]
)
def test_diversity_demotes_near_duplicates_by_title_or_attribute(describe):
    titles = [*(f"Alarm clock bakelike {colour}" for colour in COLOURS), *OTHER_TITLES]
    recommender = Recommender(model="popular")
    recommender.upsert_items({"item_id": f"i{n}", **describe(title)} for n, title in enumerate(titles))
    for n in range(10):
        recommender.observe(
            make_clicks(f"v{n}", [f"i{item}" for item in range(min(n + 1, 7))], START + n * MINUTE)
        )
    recommender.close_sessions()
    assert get_item_numbers(recommender.recommend(k=4, rules={"diversity": 0})) == [0, 1, 2, 3]
    for diversity in (0.5, 1):
        response = recommender.recommend(rules={"diversity": diversity})
        scores = [item.score for item in response]
        assert get_item_numbers(response) == [0, 4, 5, 6, 1, 2, 3] and scores == sorted(scores, reverse=True)
    pinned = recommender.recommend(k=4, rules={"diversity": 0.5, "pin": {"i3": 2}})
    assert get_item_numbers(pinned) == [4, 3, 5, 6]


@given(
    sources=st.lists(st.integers(0, 29), min_size=1, max_size=2),
    kind=st.sampled_from(["next", "similar", "together", "bestsellers"]),
    k=st.integers(1, 12),
    diversity=st.sampled_from([0, 0.5]),
)
def test_source_rules_hold_with_maximal_list_length(recommender, sources, kind, k, diversity):
    rules = {"same_as_source": ["category"], "different_from_source": ["brand"], "diversity": diversity}
    found = get_item_numbers(recommender.recommend([f"i{n}" for n in sources], k, kind=kind, rules=rules))
    eligible = {
        n
        for n in range(30)
        if n % 3 in {each % 3 for each in sources} and n % 2 not in {each % 2 for each in sources}
    }
    assert set(found) <= eligible and len(found) == len(set(found)) == min(k, len(eligible))


def test_source_is_the_viewed_item_or_the_cart_and_restricts_nothing_if_absent():
    recommender, rules = train_recommender(), {"same_as_source": ["category"]}
    recommender.observe(
        make_clicks("v", ["i3"], START + DAY, type="cart") + make_clicks("v", ["i4"], START + DAY + 1)
    )
    for kind, category in (("next", 1), ("together", 0)):
        assert {
            n % 3 for n in get_item_numbers(recommender.recommend(visitor_id="v", kind=kind, rules=rules))
        } == {category}
    for items in ([], ["unknown"]):
        assert recommender.recommend(items, rules=rules) == recommender.recommend(items)


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"diversity": 0.5},
        {"max_per": {"brand": 6}},
        {"pin": {"i25": 2, "i26": 7}},
        {"boost": {"brand": {"acme": 9}}},
    ],
)
def test_pages_by_offset_equal_one_long_list(recommender, rules):
    options = {"items": ["i0"], "rules": Rules(**rules, explore=0)}
    pages = [recommend_ids(recommender, k=5, offset=offset, **options) for offset in range(0, 35, 5)]
    assert [item_id for page in pages for item_id in page] == recommend_ids(recommender, k=35, **options)


def test_batched_and_single_lists_are_equal_under_diversity_and_source_rules(recommender):
    worker, rules = (
        recommender._runtime.worker,
        Rules(diversity=0.4, different_from_source=("brand",), exclude="seen"),
    )
    sessions = [[f"i{n}" for n in range(start, 2 * start)] for start in range(8)]
    requests = [
        (RecommendationRequest(items, k=6, rules=rules), Context(items=tuple(items))) for items in sessions
    ]
    single = [worker.engine.recommend_batch(worker.version, [request])[0] for request in requests]
    assert worker.engine.recommend_batch(worker.version, requests) == single
