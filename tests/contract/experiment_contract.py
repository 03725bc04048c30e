"""Contract tests with variants and restarts. A test class inherits `ExperimentContract` and defines `system`."""

import random
from collections import Counter
from typing import Protocol

from tests.contract.contract import DAY, FEED, MINUTE, START, get_item_ids, make_clicks

HOUR = 60 * MINUTE
# The default model, with small arrays.
HYBRID = {"model": {"dimensions": 8, "remembered_clicks": 4000}}
NEIGHBOURS = {"model": "neighbours"}


class SystemDriver(Protocol):
    """Drives one runtime, which is not yet started. Events and responses are plain dicts."""

    def restart(self, **settings):
        """Stop cleanly, if running, and start with `settings` on top of the stored ones."""

    def update_items(self, entries):
        """Upsert `entries`."""

    def send_clicks(self, clicks):
        """Return the recommendation for each of `clicks`."""

    def learn_sessions(self):
        """Close and learn all sessions, and return once the resulting model serves."""

    def get_results(self):
        """Return the experiment's report."""

    def recommend_items(self, **request):
        """Return the items for `request`."""


def make_visits(names, start_ms):
    return [click for n, name in enumerate(names) for click in make_clicks(name, ["i1"], start_ms + 1000 * n)]


def make_attributed_events(responses, start_ms, **fields):
    """Return one event for each of `responses`, on the item i2."""
    return [
        {"visitor_id": response["visitor_id"], "item_id": "i2", "timestamp": start_ms + 1000 * n, **fields}
        | ({} if "type" in fields else {"recommendation_id": response["id"]})
        for n, response in enumerate(responses)
    ]


def get_counts(results, key):
    return +Counter({variant["variant"]: variant[key] for variant in results["variants"]})


def count_visitors(responses):
    return Counter({response["visitor_id"]: response["variant"] for response in responses}.values())


class ExperimentContract:
    def test_default_model_learns_and_results_are_exact_over_weeks_and_restarts(self, system):
        system.restart(**HYBRID, variants={"b": {"share": 0.5, "model": "neighbours"}})
        system.update_items(FEED)
        rng, responses, purchases = random.Random(0), [], Counter()
        for day in range(0, 42, 7):
            clicks = []
            for n, visitor in enumerate(rng.sample(range(120), 60)):
                first = rng.randrange(20)
                items = [f"i{(first + step) % 20}" for step in range(4)]
                clicks += make_clicks(f"v{visitor}", items, START + day * DAY + 2 * n * MINUTE)
                clicks[-1]["type"] = "purchase" if n % 4 == 0 else "view"
            responses += (batch := system.send_clicks(clicks))
            purchases.update(
                response["variant"]
                for click, response in zip(clicks, batch, strict=True)
                if click.get("type") == "purchase"
            )
            system.learn_sessions()
            if day in (7, 28):
                system.restart()
        results = system.get_results()
        assert get_counts(results, "visitors") == count_visitors(responses)
        assert get_counts(results, "purchases") == purchases and purchases.total() == 90
        models = {(response["variant"], response["model"].partition("@")[0]) for response in responses}
        assert models == {("control", "hybrid"), ("b", "neighbours")}
        hits = [
            f"i{(n + 1) % 20}" in get_item_ids(system.recommend_items(items=[f"i{n}"], k=3))
            for n in range(20)
        ]
        assert sum(hits) >= 18

    def test_late_purchases_are_attributed_despite_an_old_click(self, system):
        system.restart(**NEIGHBOURS, retention="30d", variants={"b": {"share": 0.5}})
        responses = system.send_clicks(make_visits([f"v{n}" for n in range(200)], START))
        system.send_clicks(make_attributed_events(responses, START + 5 * MINUTE))
        system.send_clicks(make_clicks("old", ["i3"], START - 60 * DAY))
        system.send_clicks(make_visits([f"w{n}" for n in range(7)], START + HOUR))
        system.learn_sessions()
        system.send_clicks(make_attributed_events(responses, START + 2 * HOUR, type="purchase", revenue=1))
        results = system.get_results()
        assert get_counts(results, "visitors").total() == 208
        assert get_counts(results, "attributed_purchases").total() == 200

    def test_new_experiment_counts_only_the_visitors_that_it_served(self, system):
        system.restart(**NEIGHBOURS, variants={"b": {"share": 0.5}})
        system.send_clicks(make_visits([f"v{n}" for n in range(100)], START))
        system.restart(variants={"c": {"share": 0.25}})
        responses = system.send_clicks(make_visits([f"w{n}" for n in range(30)], START + HOUR))
        results = system.get_results()
        assert get_counts(results, "visitors") == count_visitors(responses)
        assert get_counts(results["earlier"][-1], "visitors").total() == 100

    def test_added_variant_counts_from_when_its_own_model_serves(self, system):
        system.restart(**NEIGHBOURS)
        system.send_clicks(make_visits([f"v{n}" for n in range(40)], START))
        system.learn_sessions()
        system.restart(variants={"b": {"share": 0.5, "model": "popular"}})
        responses = system.send_clicks(make_visits([f"w{n}" for n in range(40)], START + HOUR))
        system.learn_sessions()
        responses += (
            later := system.send_clicks(make_visits([f"x{n}" for n in range(40)], START + 3 * HOUR))
        )
        assert all(each["model"].startswith("popular") == (each["variant"] == "b") for each in later)
        served_count = sum(response["model"].startswith("popular") for response in responses)
        assert get_counts(system.get_results(), "visitors")["b"] == served_count > 0
