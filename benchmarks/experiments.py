"""Measures the false positive rate and power of live experiments, using the production counters."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from benchmarks.common import print_table
from nextclick.experiments.counts import ExperimentCounts, VariantCounts
from nextclick.experiments.experiment import Experiment
from nextclick.experiments.report import build_report
from nextclick.experiments.results import ExperimentResults
from nextclick.experiments.spending import SpendingHistogram
from nextclick.settings import load_settings
from nextclick.settings.variants import Variant
from nextclick_streams.events import Click, Recommendation, SessionPrefix

DAY_MS = 86_400_000
DAYS = 28
SETTINGS = load_settings(variants={"a": {"share": 0.5}, "b": {"share": 0.5}})


def build_empty_responses(prefixes: Sequence[SessionPrefix], variant: object) -> list[Any]:
    return [
        Recommendation(
            id="", visitor_id="", session_id="", position=1, item_id="", timestamp=0, model="", items=[]
        )
    ] * len(prefixes)


def simulate_daily_reports(seed: int, visitor_count: int, lift: float) -> Iterator[dict[str, Any]]:
    """Yield a report per day for `visitor_count` visitors, with variant b's conversion rate raised by `lift`.

    Visitors average 1.5 visits, 10% purchase with log-normal revenue, and each has an individual click-through
    rate.
    """
    random, experiment, results = (
        np.random.default_rng(seed),
        Experiment(SETTINGS),
        ExperimentResults(SETTINGS),
    )
    ids = [f"{seed}-{index}" for index in range(visitor_count)]
    lifted = np.array([experiment.get_variant(visitor) == "b" for visitor in ids])
    buys = random.random(visitor_count) < 0.1 * (1 + lift * lifted)
    clicks_through = random.beta(1, 4, visitor_count)
    visit_visitors = np.repeat(np.arange(visitor_count), random.geometric(2 / 3, visitor_count))
    for day, today in enumerate(np.array_split(random.permutation(visit_visitors), DAYS)):
        clicked = random.random(len(today)) < clicks_through[today]
        amounts, prefixes = random.lognormal(3, 1, len(today)), []
        for index, visitor in enumerate(today.tolist()):
            click = Click("item", day * DAY_MS + index, ids[visitor])
            if buys[visitor]:
                click.type, click.revenue = "purchase", float(amounts[index])
            if clicked[index]:
                click.recommendation_id = f"{click.timestamp:020x}-1"
            prefixes.append(SessionPrefix("", click, "", 1))
        experiment.recommend_for_clicks(prefixes, build_empty_responses)
        results.merge_records(experiment.drain_records())
        yield results.build_report()


def measure_row(test_count: int, visitor_count: int, lift: float) -> list[str]:
    winner_count = covered_count = warning_count = 0
    for seed in range(test_count):
        reports = list(simulate_daily_reports(seed, visitor_count, lift))
        winners = [report["winners"] for report in reports]
        winner_count += any(day["conversion"] == "b" if lift else any(day.values()) for day in winners)
        bounds = [report["variants"][1]["lift"]["conversion"] for report in reports]
        covered_count += all((day["low"] or -1) <= lift <= (day["high"] or np.inf) for day in bounds)
        warning_count += any(report["split_is_off"] for report in reports)
    return [
        f"{lift:.0%}",
        f"{visitor_count:,}",
        *map(str, (test_count, winner_count, covered_count, warning_count)),
    ]


def measure_revenue_miss_rate(
    sigma: float, run_count: int, visitor_count: int = 20_000, buyer_rate: float = 0.025
) -> float:
    """Return the fraction of runs whose revenue interval excludes the true capped mean on at least one day."""
    miss_count, mu = 0, 3
    for seed in range(run_count):
        random, group, spending = np.random.default_rng(seed), VariantCounts(), SpendingHistogram()
        group.overall.spending[""], counts = spending, ExperimentCounts({"all": group})
        for _ in range(DAYS):
            group.visitors += visitor_count // DAYS
            for amount in random.lognormal(mu, sigma, random.binomial(visitor_count // DAYS, buyer_rate)):
                spending.replace_amount(0, float(amount))
            (row,) = build_report(counts, {"all": Variant(share=1)}, "7d")["variants"]
            if (estimate := row["revenue_per_visitor"])["low"] is not None:
                z = (math.log(estimate["cap"]) - mu) / sigma
                capped_mean = math.exp(mu + sigma**2 / 2) * ndtr(z - sigma) + estimate["cap"] * ndtr(-z)
                if not estimate["low"] <= buyer_rate * capped_mean <= estimate["high"]:
                    miss_count += 1
                    break
    return miss_count / run_count


if __name__ == "__main__":
    started = time.process_time()
    header = [
        "True lift",
        "Visitors",
        "Tests",
        "Named a winner",
        "Lift always within its interval",
        "Split warnings",
    ]
    print_table(header, [measure_row(200, 10_000, 0), measure_row(10, 100_000, 0.1)])
    print_table(
        ["Sigma of log spending", "Runs whose revenue interval ever missed"],
        ([sigma, f"{measure_revenue_miss_rate(sigma, 1_000):.1%}"] for sigma in (1, 1.5, 2)),
    )
    print(f"{time.process_time() - started:.0f} s of CPU")
