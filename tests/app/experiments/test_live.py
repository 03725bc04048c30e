"""Integration tests of variants through `Recommender`."""

import json
from collections import Counter

import pytest

from nextclick import Recommender
from nextclick.state.directory import StateDirectory
from tests.app.click_files import START, run_cli

VARIANTS = {
    "a": {"share": 0.5},
    "b": {"share": 0.5, "model": "repeat", "rules": {"blocked": ["i0"]}},
    "twin": {"shadow": True},
}


def make_session_clicks(first, count):
    return [
        {
            "visitor_id": f"v{n}",
            "item_id": f"i{(n + step) % 9}",
            "timestamp": START + n * 3_600_000 + step * 1000,
        }
        for n in range(first, first + count)
        for step in range(3)
    ]


@pytest.fixture
def experiment_recommender():
    return Recommender(model="neighbours", k=2, variants=VARIANTS, placements={"home": {}})


def test_variant_is_sticky_with_own_model_and_rules_and_shadow_is_not_served(experiment_recommender):
    responses = experiment_recommender.observe(make_session_clicks(0, 200))
    assert len({(response.visitor_id, response.variant) for response in responses}) == 200
    assert {(response.variant, response.model.partition("@")[0]) for response in responses} == {
        ("a", "neighbours"),
        ("b", "repeat"),
    }
    offering = {response.variant for response in responses for item in response.items if item.item_id == "i0"}
    assert offering == {"a"}
    *_, shadow = experiment_recommender.results()["variants"]
    assert shadow["targets"] == 400 and shadow["hit_rate"] > 0.8 > shadow["shown_hit_rate"] > 0.4


def test_results_count_each_event_once_across_restart(experiment_recommender, tmp_path, capsys):
    responses = experiment_recommender.observe(make_session_clicks(0, 20))[2::3]
    now = START + 20 * 3_600_000
    events = [
        {"visitor_id": response.visitor_id, "item_id": "x", "timestamp": now + n, "type": kind, "revenue": 10}
        | {"event_id": f"{kind}{n}", "recommendation_id": None if kind == "purchase" else response.id}
        for n, response in enumerate(responses)
        for kind in ("impression", "view", "purchase")[: 1 + n % 3]
    ]
    experiment_recommender.observe(events[:25])
    experiment_recommender.save(tmp_path)
    experiment_recommender = Recommender.load(tmp_path)
    experiment_recommender.observe(events[10:])
    experiment_recommender.save(tmp_path)

    assert run_cli("results", "--state", tmp_path, "--json") == 0
    for row in list(map(json.loads, capsys.readouterr().out.splitlines()))[:2]:
        depths = [n % 3 for n, response in enumerate(responses) if response.variant == row["variant"]]
        assert row["visitors"] == row["shown"] == len(depths)
        assert row["clicked"] == len(depths) - depths.count(0)
        assert row["purchases"] == depths.count(2) == row["attributed_revenue"] / 10
    assert run_cli("results", "--state", tmp_path) == 0
    assert "No winner so far" in capsys.readouterr().out

    assert run_cli("forget", "v3", "--state", tmp_path) == 0
    with StateDirectory(tmp_path) as state_directory:
        assert state_directory.load_results().get_sizes() == {"experiment_visitors": 19}


def test_login_only_order_is_attributed_to_device_variant(experiment_recommender):
    sent = Counter()
    for n in range(40):
        shown, now = experiment_recommender.recommend(visitor_id=f"device{n}"), START + n * 60_000
        click = {"item_id": "x", "user_id": f"user{n}", "timestamp": now}
        experiment_recommender.observe(click | {"visitor_id": f"device{n}", "recommendation_id": shown.id})
        assert experiment_recommender.recommend(visitor_id=f"user{n}").variant == shown.variant
        experiment_recommender.observe(click | {"type": "purchase", "timestamp": now + 1000})
        sent[shown.variant] += 1
    for row in experiment_recommender.results()["variants"][:2]:
        assert row["visitors"] == row["purchases"] == row["attributed_purchases"] == sent[row["variant"]]


def test_results_command_shows_net_revenue_per_currency(tmp_path, capsys):
    rows = [
        "ann,rug,purchase,o1,80,USD",
        "ann,rug,purchase,o1,80,USD",
        "bob,lamp,purchase,o2,3000,JPY",
        "cy,lamp,purchase,o3,,USD",
        "ann,rug,refund,o1,30,USD",
    ]
    header = "visitor_id,item_id,type,order_id,revenue,currency,timestamp"
    lines = [f"{row},{START + index * 60_000}" for index, row in enumerate(rows)]
    (clicks := tmp_path / "clicks.csv").write_text("\n".join([header, *lines, ""]))
    assert run_cli("replay", clicks, "--model", "popular", "--state", tmp_path / "state") == 0
    capsys.readouterr()
    assert run_cli("results", "--state", tmp_path / "state") == 0
    printed = capsys.readouterr()
    assert "3,000.00 JPY, 50.00 USD" in printed.out and "1 purchases have no readable price" in printed.err


def test_new_variant_counts_with_its_own_model(tmp_path):
    recommender = Recommender(model="neighbours")
    recommender.observe(make_session_clicks(0, 50))
    recommender.save(tmp_path)
    recommender = Recommender.load(tmp_path, variants={"b": {"share": 0.5, "model": "repeat"}})
    responses = recommender.observe(make_session_clicks(50, 100))
    own = [response for response in responses if response.model.startswith("repeat")]
    assert recommender.results()["variants"][1]["answers"] == len(own) > 0
