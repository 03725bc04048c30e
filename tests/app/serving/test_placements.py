import re
from collections import Counter
from datetime import date
from itertools import product
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick import Recommender, UserError
from nextclick.serving.exploration import EXPLORATION_REASON
from nextclick.serving.query import parse_query
from nextclick.serving.request import RecommendationRequest
from nextclick_online_model.settings import Kind
from nextclick_streams.events import Context
from tests.app.sample_data import (
    CATEGORIES,
    DAY,
    ITEMS,
    START,
    get_item_ids,
    get_item_numbers,
    make_click_history,
    make_clicks,
    train_recommender,
)

KINDS = get_args(Kind)
ALL_IDS = [f"i{n}" for n in range(30)]


@pytest.fixture(scope="module")
def placement_recommender():
    placements = {"cheap": {"k": 3, "fields": ["price"], "rules": {"at_most": {"price": 100}}}}
    recommender = train_recommender(placements=placements)
    recommender.upsert_items({"item_id": "i6", "available": False})
    return recommender


def test_placement_supplies_defaults_and_its_rules_cannot_be_relaxed(placement_recommender):
    response = placement_recommender.recommend(["i12"], placement="cheap")
    assert [item.fields for item in response] == [{"price": 10 * n} for n in get_item_numbers(response)]
    assert len(response) == 3
    longer = placement_recommender.recommend(
        ["i12"], 30, placement="cheap", fields=[], rules={"at_most": {"price": 500}}
    )
    assert sorted(get_item_numbers(longer)) == [0, 1, 2, 3, 4, 5, 7, 8, 9, 10]
    assert b"fields" not in msgspec.json.encode(longer)


def test_click_responses_use_configured_placement():
    placements = {"hats": {"kind": "similar", "k": 4, "rules": {"only": {"category": "hats"}}}}
    recommender = train_recommender(placements=placements, placement="hats", exclude="none")
    (response,) = recommender.observe(make_clicks("v", ["i2"], START + DAY, event_id="e1"))
    assert (response.placement, response.event_id, len(response.items)) == ("hats", "e1", 4)
    assert all(n % 3 == 2 and n != 2 for n in get_item_numbers(response.items))
    assert len(recommender.recommend(["i2"])) == 20
    with pytest.raises(UserError, match="did you mean 'hats'"):
        Recommender(model="popular", placements=placements, placement="hat")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"placement": "cheep"}, "did you mean 'cheap'"),
        ({"fields": ["prise"]}, "did you mean 'price'"),
        ({"rules": {"only": {"product_id": "i1"}}}, "write 'item_id'"),
        ({"rules": {"at_least": {"stock": 1}}}, "only items in stock"),
        ({"rules": {"at_least": {"brand": 3}}}, "'brand'.*use only or without"),
        ({"rules": {"at_least": {"price": "2024-01-31"}}}, "'price'.*as a number"),
    ],
)
def test_invalid_request_is_rejected_with_hint(placement_recommender, options, hint):
    with pytest.raises(UserError, match=hint):
        placement_recommender.recommend(["i0"], **options)


def test_candidates_are_filtered_and_ranked_with_unknown_ids_last(placement_recommender):
    order = get_item_ids(
        placement_recommender.recommend(
            ["i0"], candidates=["mystery", "i25", "i6", "i1", "i0", "i1", *ALL_IDS[7:]]
        )
    )
    assert (set(order[:2]), order[-1]) == ({"i0", "i1"}, "mystery")
    assert sorted(order) == sorted(["mystery", "i0", "i1", *ALL_IDS[7:]])
    for rules in ({"blocked": ["mystery"]}, {"only": {"brand": "zenith"}}):
        assert get_item_ids(placement_recommender.recommend(candidates=["mystery", "i1"], rules=rules)) == [
            "i1"
        ]
    assert placement_recommender.recommend(["i0"], candidates=[]) == []


def test_only_and_without_accept_item_ids(placement_recommender):
    assert set(
        get_item_ids(
            placement_recommender.recommend(rules={"only": {"item_id": ["i3", "i6", "i28", "typo"]}})
        )
    ) == {"i3", "i28"}
    assert "i1" not in get_item_ids(
        placement_recommender.recommend(["i0"], rules={"without": {"item_id": "i1"}})
    )


def test_bounds_accept_dates():
    recommender = Recommender(model="popular")
    added = {
        "a": "2024-01-30",
        "b": "2024-01-31T18:00:00Z",
        "c": "2024-02-01 00:30:00+01:00",
        "d": "2024-02-01",
    }
    recommender.upsert_items({"item_id": item, "added": day} for item, day in added.items())
    rules = {"at_least": {"added": date(2024, 1, 31)}, "at_most": {"added": "2024-01-31"}}
    assert sorted(get_item_ids(recommender.recommend(rules=rules))) == ["b", "c"]
    with pytest.raises(UserError, match=r"'added'.*like 2024-01-31"):
        recommender.recommend(rules={"at_least": {"added": 2024}})


@pytest.mark.parametrize("session", [["i0", "i4"], []])
def test_boost_reranks_value_and_preserves_relative_order(placement_recommender, session):
    def recommend_with_boost(factor):
        return get_item_numbers(
            placement_recommender.recommend(session, 4, rules={"boost": {"brand": {"acme": factor}}})
        )

    unboosted = get_item_numbers(placement_recommender.recommend(session, 30))
    assert recommend_with_boost(1) == unboosted[:4]
    assert recommend_with_boost(1e6)[:2] == [n for n in unboosted if n % 2 == 0][:2]
    assert recommend_with_boost(1e-6)[:2] == [n for n in unboosted if n % 2][:2]


def test_pin_sets_position_unless_item_is_excluded(placement_recommender):
    pins = {"i25": 2, "i6": 1, "i0": 3, "i27": 4, "i29": 9}
    response = placement_recommender.recommend(["i0"], 4, rules={"pin": pins, "blocked": ["i27"]})
    first, *others = get_item_ids(placement_recommender.recommend(["i0"], 3))
    assert get_item_ids(response) == [first, "i25", *others] and response[1].reason == "pinned"


@given(
    kind=st.sampled_from(KINDS),
    session=st.lists(st.sampled_from([*ALL_IDS, "typo"]), max_size=4),
    k=st.integers(1, 30),
    pinned=st.lists(st.sampled_from(ALL_IDS), max_size=3, unique=True),
    candidates=st.none() | st.lists(st.sampled_from(ALL_IDS)),
    per_category=st.integers(1, 10),
)
def test_rules_hold_for_every_kind_with_pins_boosts_and_exploration(
    placement_recommender, kind, session, k, pinned, candidates, per_category
):
    rules = {
        "exclude": "seen",
        "at_most": {"price": 270},
        "max_per": {"category": per_category},
        "boost": {"brand": {"zenith": 3}},
        "pin": {item: 2 * index + 1 for index, item in enumerate(pinned)},
        "explore": 1,
    }
    response = placement_recommender.recommend(session, k, kind=kind, candidates=candidates, rules=rules)
    eligible = set(get_item_numbers(ITEMS[:28])) - {6} - {n for n in range(30) if f"i{n}" in session}
    eligible &= set(range(30)) if candidates is None else {int(item[1:]) for item in candidates}
    found, scores = get_item_numbers(response), [item.score for item in response]
    assert len(found) == len(set(found)) and set(found) <= eligible and scores == sorted(scores, reverse=True)
    assert max(Counter(n % 3 for n in found).values(), default=0) <= per_category
    assert len(found) == min(
        k, sum(min(count, per_category) for count in Counter(n % 3 for n in eligible).values())
    )


def test_exploration_adds_same_category_cold_start_item_to_tenth_of_lists(placement_recommender):
    sessions = list(product(ALL_IDS[:20], repeat=2))
    responses = [(session, placement_recommender.recommend(session, 5)) for session in sessions]
    assert not any(item.reason == EXPLORATION_REASON for _, response in responses for item in response[:-1])
    tried = [
        (session, get_item_numbers(response)[-1])
        for session, response in responses
        if response[-1].reason == EXPLORATION_REASON
    ]
    assert 20 <= len(tried) <= 60
    assert all(n >= 20 and CATEGORIES[n % 3] == CATEGORIES[int(last[1:]) % 3] for (_, last), n in tried)
    assert len({n for _, n in tried}) >= 7
    for options in ({"k": 4}, {"k": 5, "rules": {"explore": 0}}):
        assert placement_recommender.recommend(tried[0][0], **options)[-1].reason != EXPLORATION_REASON


def test_together_uses_cart_when_request_has_no_items():
    recommender = train_recommender()
    recommender.observe(
        make_clicks("v", ["i8"], START + DAY, type="cart") + make_clicks("v", ["i15"], START + DAY + 1)
    )
    response = recommender.recommend(k=3, visitor_id="v", kind="together", rules={"exclude": "none"})
    assert response == recommender.recommend(["i8"], 3, kind="together")


def test_documented_placement_queries_return_expected_lists(tmp_path):
    guide = (Path(__file__).parents[3] / "docs" / "guides/placements.md").read_text()
    (tmp_path / "shop.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.S)[1])
    recommender = Recommender(tmp_path / "shop.toml", model="neighbours")
    recommender.replace_items(ITEMS)
    recommender.observe(make_click_history())
    recommender.close_sessions()
    requests = map(parse_query, re.findall(r"recommendations\?(.*)'", guide))
    responses = [recommender.recommend(**msgspec.structs.asdict(request)) for request in requests]
    assert list(map(len, responses)) == [6, 4, 12, 4, 10]
    assert all("price" in item.fields for response in responses[:3] for item in response)


def test_equal_options_share_model_call_and_match_single_requests(placement_recommender, monkeypatch):
    worker, calls = placement_recommender._runtime.worker, []
    hats = {"only": {"category": "hats"}}
    bodies = [
        {"items": [item], "k": 3} | ({"rules": hats} if n % 2 else {}) for n, item in enumerate(ALL_IDS[:10])
    ]
    requests = [
        (msgspec.convert(body, RecommendationRequest), Context(items=tuple(body["items"]))) for body in bodies
    ]
    alone = [worker.engine.recommend_batch(worker.version, [one])[0] for one in requests]
    rank = worker.version.rank_items
    monkeypatch.setattr(
        worker.version, "rank_items", lambda *given, **named: calls.append(1) or rank(*given, **named)
    )
    assert worker.engine.recommend_batch(worker.version, requests) == alone
    assert len(calls) == 2


def test_variant_applies_its_model_and_rules():
    variants = {"all": {"share": 1, "model": "popular", "rules": {"only": {"brand": "acme"}}}}
    recommender = train_recommender(variants=variants, rules={"blocked": ["i2"]}, k=30)
    (response,) = recommender.observe(make_clicks("v", ["i1"], START + DAY))
    assert response.model.startswith("popular@")
    assert sorted(get_item_numbers(response.items)) == [0, *range(4, 30, 2)]


def test_top_level_boost_and_pin_merge_into_rules():
    body = b'{"boost": {"brand": {"acme": 2}}, "pin": {"a": 1}, "rules": {"pin": {"b": 2}}}'
    assert msgspec.json.decode(body, type=RecommendationRequest) == parse_query(
        "boost=brand:acme:2&pin=a:1&pin=b:2"
    )
