from nextclick.experiments import item_statistics
from nextclick.experiments.experiment import Experiment
from nextclick.experiments.item_statistics import ItemCounts
from nextclick_streams.events import RecommendedItem
from tests.app.experiments.harness import DAY, ExperimentHarness


def report_responses(harness, placement, *lists):
    """Merge `lists` of item ids into the results, as the records of a separate worker."""
    worker = Experiment(harness.settings)
    worker.record_responses((placement, [RecommendedItem(item, 0, "") for item in items]) for items in lists)
    harness.results.merge_records(worker.drain_records())


def test_counts_merge_across_workers_and_survive_restart():
    harness = ExperimentHarness({})
    report_responses(harness, "home", "xy", "xz")
    report_responses(harness, "home", "x")
    report_responses(harness, None, "x")
    response_id = harness.make_response_id("ann")
    for kind in ("view", "cart"):
        harness.send_event("ann", kind, answer=response_id)
    harness.send_event("ann", "purchase", revenue=5, currency="EUR")
    harness.send_event("bob", "purchase", revenue=7, currency="EUR")
    harness.simulate_restart()
    items = harness.results.items
    assert items.get_counts("home") == {
        "x": ItemCounts(recommended=3, clicked=1, carts=1, purchases=1, revenue={"EUR": 5}),
        "y": ItemCounts(1),
        "z": ItemCounts(1),
    }
    assert items.get_counts()["x"].recommended == 4
    assert items.get_placements() == ["(clicks)", "(questions)", "home"]
    assert items.get_response_count("home") == 3


def test_counts_expire_after_two_periods():
    harness = ExperimentHarness({})
    for day, item in [(0, "x"), (14, "y"), (28, "z")]:
        harness.results.expire_visitors(day * DAY)
        report_responses(harness, "home", item)
    assert (set(harness.results.items.get_counts()), harness.results.items.since) == ({"y", "z"}, 14 * DAY)


def test_item_limit_keeps_most_recommended_items(monkeypatch):
    monkeypatch.setattr(item_statistics, "MAX_PLACEMENT_ITEMS", 4)
    harness = ExperimentHarness({})
    report_responses(harness, "home", "abcdefx", "x")
    counts = harness.results.items.get_counts()
    assert len(counts) <= 4 and counts["x"].recommended == 2 and not harness.results.items.is_complete
