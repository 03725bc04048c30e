from collections import Counter
from itertools import chain, pairwise

import pytest

from nextclick_simulator.synthetic import Drift, Shop, TasteShift

CAMPING = ("tents", "stoves", "lanterns")


def flatten_chunks(chunks):
    return list(chain.from_iterable(chunks))


def has_route(session, route):
    edges = {frozenset(pair) for pair in pairwise(item.rpartition("-")[0] for item in session.items)}
    return all(frozenset(pair) in edges for pair in pairwise([*route, route[0]]))


def test_clicks_are_deterministic_per_seed():
    assert flatten_chunks(Shop(seed=1).clicks(200)) == flatten_chunks(Shop(seed=1).clicks(200))
    assert flatten_chunks(Shop(seed=1).clicks(200)) != flatten_chunks(Shop(seed=2).clicks(200))


def test_shorter_run_is_prefix_of_longer_run():
    assert flatten_chunks(Shop().generate_sessions(300))[:100] == flatten_chunks(
        Shop().generate_sessions(100)
    )


def test_clicks_match_sessions_in_time_order_across_blocks():
    shop = Shop(items=100)
    clicks = flatten_chunks(shop.clicks(6_000))
    assert all(a.timestamp <= b.timestamp for a, b in pairwise(clicks))
    items_by_visitor = {}
    for click in clicks:
        items_by_visitor.setdefault(click.visitor_id, []).append(click.item_id)
    assert items_by_visitor == {
        session.visitor_id: session.items for session in flatten_chunks(shop.generate_sessions(6_000))
    }
    assert {click.item_id for click in clicks} <= {entry.item_id for entry in shop.entries()}


def test_injected_route_has_configured_fractions():
    sessions = flatten_chunks(
        Shop(drifts=[Drift(4_000, CAMPING, before=0.02, after=0.10)]).generate_sessions(8_000)
    )
    on_route = [has_route(session, CAMPING) for session in sessions]
    assert sum(on_route[:4_000]) / 4_000 == pytest.approx(0.02, abs=0.007)
    assert sum(on_route[4_000:]) / 4_000 == pytest.approx(0.10, abs=0.015)


def test_taste_shift_changes_bestsellers():
    sessions = flatten_chunks(Shop(drifts=[TasteShift(3_000)]).generate_sessions(4_500))

    def find_bestsellers(part):
        return {
            item for item, _ in Counter(flatten_chunks(session.items for session in part)).most_common(10)
        }

    assert len(find_bestsellers(sessions[:1_500]) & find_bestsellers(sessions[1_500:3_000])) >= 6
    assert len(find_bestsellers(sessions[1_500:3_000]) & find_bestsellers(sessions[3_000:])) <= 3
