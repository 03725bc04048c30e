"""Tests of `Experiment` and `ExperimentResults` together, without a model."""

import random
from collections import Counter

import pytest

from nextclick.experiments import attribution
from nextclick.experiments.assignment import hash_id
from nextclick.experiments.records import ExperimentRecords, create_response_id, delete_visitors_from_records
from nextclick.experiments.tables import build_tables
from nextclick.settings import load_settings
from nextclick_streams.errors import UserError
from nextclick_streams.events import Click, SessionPrefix
from tests.app.experiments.harness import DAY, EQUAL_SPLIT, ExperimentHarness


def test_assignment_is_deterministic_and_matches_shares():
    variants = {"new": {"share": 0.1}, "old": {"share": 0.3}}
    one, other = (
        ExperimentHarness(variants).experiment,
        ExperimentHarness(dict(reversed(variants.items()))).experiment,
    )
    names = [one.get_variant(str(visitor)) for visitor in range(20_000)]
    assert names == [other.get_variant(str(visitor)) for visitor in range(20_000)]
    shares = {name: count / 20_000 for name, count in Counter(names).items()}
    assert shares == pytest.approx({"control": 0.6, "new": 0.1, "old": 0.3}, abs=0.01)
    # Golden value: changing it would reassign visitors during a running experiment.
    assert (
        "".join(ExperimentHarness().experiment.get_variant(str(visitor)) for visitor in range(16))
        == "babaaaabbbbaabab"
    )


@pytest.mark.parametrize(
    ("variants", "cause"),
    [
        ({"a": {"share": 0.6}, "b": {"share": 0.6}}, "add up to 1.2"),
        ({"control": {"share": 0.5}}, "add up to 0.5"),
        ({"a": {"model": "popular"}}, "no share"),
        ({"a b": {"share": 1}}, "letters"),
        ({"a": {"share": 1, "model": "populer"}}, "popular"),
    ],
)
def test_invalid_variants_raise_error_with_cause(variants, cause):
    with pytest.raises(UserError, match=cause):
        load_settings(variants=variants)


def test_view_with_unknown_recommendation_id_is_not_counted_as_sale():
    harness = ExperimentHarness(variants={})
    for kind in ("view", "cart", "purchase"):
        harness.send_event("ann", kind, answer="not an answer's id", revenue=5)
    assert [harness.sum_report_field(key) for key in ("carts", "purchases", "revenue")] == [1, 1, 5]


@pytest.mark.parametrize("seed", range(3))
def test_counts_match_recount_across_restarts(seed):
    rng, harness, events = random.Random(seed), ExperimentHarness(attribution="2d"), []
    response_ids = {
        f"v{n}": [harness.make_response_id(f"v{n}", placement) for placement in ("home", "cart") * 3]
        for n in range(40)
    }
    for step in range(1_000):
        visitor, kind = (
            rng.choice(list(response_ids)),
            rng.choice(["impression", "view", "cart", "purchase"]),
        )
        answer = rng.choice(response_ids[visitor]) if kind == "impression" or rng.random() < 0.3 else None
        events.append((visitor, kind, rng.choice("xyz"), answer, step / 64, rng.randrange(100)))
        harness.send_event(*events[-1])
        if rng.random() < 0.02:
            harness.simulate_restart()

    for row in harness.results.build_report()["variants"]:
        own = [event for event in events if harness.experiment.get_variant(event[0]) == row["variant"]]
        leads = [event for event in own if event[3] and event[1] != "impression"]
        bought = [event for event in own if event[1] == "purchase"]
        credited = Counter()
        for visitor, _, item, _, day, revenue in bought:
            recent = [
                lead for lead in leads if (lead[0], lead[2]) == (visitor, item) and 0 <= day - lead[4] <= 2
            ]
            if recent:
                credited[recent[-1][3].rpartition(".")[2]] += revenue
        recount = {
            "visitors": len({event[0] for event in own}),
            "shown": len({event[3] for event in own if event[3]}),
            "clicked": len({lead[3] for lead in leads}),
            "carts": sum(event[1] == "cart" for event in own),
            "purchases": len(bought),
            "buyers": len({event[0] for event in bought}),
            "revenue": sum(event[5] for event in bought),
            "attributed_revenue": credited.total(),
        }
        assert {key: row[key] for key in recount} == recount
        assert {own["placement"]: own["revenue"] for own in row["placements"] if own["revenue"]} == credited
        assert row["click_through"]["mean"] == recount["clicked"] / recount["shown"]


def test_invalid_recommendation_ids_are_reported_and_not_attributed():
    harness = ExperimentHarness()
    harness.send_event("ann", answer="made-up")
    harness.send_event("ann", answer=create_response_id(None, "home"))
    assert harness.sum_report_field("clicked") == 0 and len(harness.results.build_report()["warnings"]) == 2


def test_visitor_hash_is_deleted_or_expires_while_counts_persist():
    harness = ExperimentHarness(retention="5d")

    def is_stored(visitor):
        return str(hash_id(visitor)) in repr(harness.save_results())

    harness.send_event("misdated", day=900)
    for visitor in ("ann-1234", "bob-1234"):
        harness.send_event(visitor, "purchase")
    assert is_stored("ann-1234") and "ann-1234" not in repr(harness.store)
    harness.results.delete_visitor("ann-1234")
    assert not is_stored("ann-1234") and is_stored("bob-1234")
    harness.results.expire_visitors(4 * DAY)
    assert is_stored("bob-1234")
    harness.results.expire_visitors(6 * DAY)
    assert not is_stored("bob-1234") and (
        harness.sum_report_field("visitors"),
        harness.sum_report_field("purchases"),
    ) == (3, 2)


def test_visitor_limit_evicts_and_warns(monkeypatch):
    monkeypatch.setattr(attribution, "MAX_VISITORS", 10)
    harness = ExperimentHarness()
    for visitor in range(25):
        harness.send_event(str(visitor))
    assert harness.results.get_sizes() == {"experiment_visitors": 10}
    assert "15 visitors were evicted" in harness.results.build_report()["warnings"][0]


def test_share_change_archives_report_but_new_shadow_does_not():
    harness = ExperimentHarness()
    harness.send_event("ann", "purchase")
    shadowed, ramped = (
        ExperimentHarness(EQUAL_SPLIT | {"s": {"shadow": True}}),
        ExperimentHarness({"a": {"share": 0.2}, "b": {"share": 0.8}}),
    )
    for later in (shadowed, ramped):
        later.results.load_state(harness.save_results())
    assert (shadowed.sum_report_field("purchases"), ramped.sum_report_field("purchases")) == (1, 0)
    assert (
        ramped.results.build_report()["earlier"][0]["variants"] == harness.results.build_report()["variants"]
    )


def test_no_variants_skips_views_and_attributes_sales():
    harness = ExperimentHarness({})
    harness.experiment.recommend_for_clicks(
        [SessionPrefix("", Click("x", 0, "ann"), "", 1)], lambda visits, _: []
    )
    assert harness.experiment.drain_records() is None
    harness.send_event("ann", answer=harness.make_response_id("ann"))
    for visitor in ("ann", "bob"):
        harness.send_event(visitor, "purchase", revenue=5)
    (row,) = harness.results.build_report()["variants"]
    assert (row["clicked"], row["revenue"], row["attributed_revenue"], row["visitors"]) == (
        1,
        10,
        5,
        None,
    )


def test_sample_ratio_mismatch_warns_and_suppresses_winner():
    harness = ExperimentHarness()
    for number in range(4_000):
        if harness.experiment.get_variant(str(number)) == "a":
            harness.send_event(str(number), "view" if number % 3 else "purchase")
        elif number % 3 == 0:
            harness.send_event(str(number), "purchase")
    report = harness.results.build_report()
    assert report["variants"][1]["lift"]["conversion"]["low"] > 0
    assert "not the configured one" in report["warnings"][0] and not any(report["winners"].values())


def test_records_count_for_the_experiment_that_answered_them():
    old = ExperimentHarness()
    old.send_event("ann")
    new = ExperimentHarness(EQUAL_SPLIT | {"b": {"share": 0.25}, "c": {"share": 0.25}}, old.save_results())
    old.results = new.results  # the worker still has the old variants
    for number in range(100):
        old.send_event(f"v{number}", "purchase", revenue=1)
    new.send_event("bob", day=1)
    new.results.expire_visitors(2 * DAY)
    new.simulate_restart()
    assert (new.sum_report_field("visitors"), new.sum_report_field("purchases")) == (1, 0)
    (earlier,) = new.results.build_report()["earlier"]
    assert sum(row["purchases"] for row in earlier["variants"]) == 100
    assert len(list(new.store.iter_blobs("results/visitor/"))) == 1


def test_experiment_without_visitors_does_not_end_its_predecessor():
    first = ExperimentHarness()
    first.send_event("ann", "purchase")
    unused = ExperimentHarness({"c": {"share": 0.5}}, first.save_results())
    restored = ExperimentHarness(store=unused.save_results())
    restored.send_event("ann")
    assert (restored.sum_report_field("visitors"), restored.sum_report_field("purchases")) == (1, 1)
    assert restored.results.build_report()["earlier"] == []


def test_visitors_count_once_every_variant_model_serves():
    harness = ExperimentHarness({"b": {"share": 0.5, "model": "repeat"}})
    harness.experiment.sync_models(lambda name: False)
    harness.send_event("ann", "purchase", revenue=5)
    assert harness.sum_report_field("visitors") == 0
    assert "the model repeat serves" in harness.results.build_report()["warnings"][0]
    harness.experiment.sync_models({"repeat"}.__contains__)
    harness.send_event("bob")
    assert harness.sum_report_field("visitors") == 1 and not harness.results.build_report()["warnings"]


@pytest.mark.parametrize("day", [40, 900])
def test_misdated_click_changes_neither_period_nor_attribution(day):
    harness = ExperimentHarness(retention="30d")
    harness.send_event("ann", answer=harness.make_response_id("ann"), day=100)
    harness.results.expire_visitors(100 * DAY)
    harness.send_event("ann", day=day)
    harness.results.expire_visitors(100 * DAY)
    report = harness.results.build_report()
    assert report["first_click"] == report["last_click"] == 100 * DAY
    harness.simulate_restart()
    harness.send_event("ann", "purchase", day=100.1)
    assert (harness.sum_report_field("visitors"), harness.sum_report_field("attributed_purchases")) == (1, 1)


def test_deletion_writes_only_that_visitor_and_the_totals():
    harness = ExperimentHarness()
    for number in range(500):
        harness.send_event(f"v{number}", "purchase", revenue=5)
    harness.save_results()
    assert harness.results.get_visitor_data("v7")["revenue_by_currency"] == {"": 5}
    (name,) = harness.results.delete_visitor("v7")
    blobs = harness.results.get_changed_blobs()
    assert blobs.keys() == {name, "results"} and blobs[name] is None and len(blobs["results"]) < 3_000
    assert harness.results.get_visitor_data("v7") is None


def test_deletion_removes_visitor_from_serialised_records():
    experiment = ExperimentHarness().experiment
    experiment.record_clicks([SessionPrefix("", Click("x", 0, name), "", 1) for name in ("ann", "bob")])
    data = experiment.drain_records()
    assert delete_visitors_from_records(data, ["cy"]) is data
    remaining = ExperimentRecords.from_bytes(delete_visitors_from_records(data, ["ann"]))
    assert [click.visitor for click in remaining.clicks] == [hash_id("bob")]


def test_order_counts_once_and_refunds_subtract_at_most_its_revenue():
    harness = ExperimentHarness()
    harness.send_event("ann", item="rug", answer=harness.make_response_id("ann"))
    for item, revenue in [("rug", 80), ("lamp", 20)] * 2:
        harness.send_event("ann", "purchase", item, revenue=revenue, order_id="o1", currency="USD")

    def get_totals():
        harness.simulate_restart()
        keys = ("purchases", "revenue", "attributed_revenue", "refunded")
        return *map(harness.sum_report_field, keys), harness.results.items.get_counts()["rug"].revenue["USD"]

    assert get_totals() == (2, 100, 80, 0, 80)
    harness.send_event("backend", "refund", "rug", day=3, revenue=30, order_id="o1")
    assert get_totals() == (2, 70, 50, 30, 50)
    for _ in range(2):
        harness.send_event("backend", "refund", "", day=4, order_id="o1")
    assert get_totals() == (2, 0, 0, 100, 0)
    assert not harness.results.build_report()["warnings"]
    harness.send_event("ann", "refund", "", day=5, revenue=10, order_id="unknown")
    assert get_totals() == (2, 0, 0, 100, 0)
    assert "1 refunds match no purchase" in harness.results.build_report()["warnings"][0]


def test_currencies_are_not_added_and_missing_prices_are_reported():
    harness = ExperimentHarness({"all": {"share": 1}})
    for visitor, revenue, currency in [
        ("a", 5, "USD"),
        ("b", 15, "USD"),
        ("b", 3000, "JPY"),
        ("c", None, "USD"),
    ]:
        harness.send_event(visitor, "purchase", revenue=revenue, currency=currency)
    report = harness.results.build_report()
    (row,) = report["variants"]
    assert (report["currency"], row["revenue"]) == ("USD", 20)
    assert row["revenue_by_currency"] == {"USD": 20, "JPY": 3000}
    assert row["revenue_per_visitor"]["mean"] == pytest.approx(20 / 3)
    assert "JPY" in report["warnings"][0] and "1 purchases have no readable price" in report["warnings"][1]
    assert "3,000.00 JPY, 20.00 USD" in build_tables(report)[0].rows[0]


@pytest.mark.parametrize("impression_on", ["home", "(clicks)"])
def test_one_impression_does_not_change_click_through_basis(impression_on):
    harness = ExperimentHarness({"all": {"share": 1}})
    for number in range(200):
        harness.send_event(f"v{number}", answer=f"{number:020x}-1" if number % 5 == 0 else None)
    shown_id = harness.make_response_id("v1") if impression_on == "home" else f"{1:020x}-1"
    harness.send_event("v1", "impression", answer=shown_id)
    (row,) = harness.results.build_report()["variants"]
    estimate = row["click_through"]
    assert estimate["low"] < estimate["mean"] == pytest.approx(0.2, abs=0.002)
    expected = {"(clicks)": "answers"} | ({"home": "shown"} if impression_on == "home" else {})
    assert {entry["placement"]: entry["click_through_of"] for entry in row["placements"]} == expected


def test_verdict_names_variants_that_beat_control_without_a_winner():
    harness = ExperimentHarness({"a": {"share": 1 / 3}, "b": {"share": 1 / 3}})
    rng, rates = random.Random(0), {"control": 0.14, "a": 0.47, "b": 0.43}
    for visitor in map(str, range(900)):
        buys = rng.random() < rates[harness.experiment.get_variant(visitor)]
        harness.send_event(visitor, "purchase" if buys else "view", revenue=0)
    report = harness.results.build_report()
    assert report["verdicts"] == ["a and b beat control on conversion, and cannot be told apart yet."]
    assert not any(report["winners"].values())
