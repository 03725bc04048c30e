"""Tests on simulated experiments with a daily interim analysis."""

import numpy as np
import pytest

from benchmarks.experiments import measure_revenue_miss_rate
from nextclick.experiments.counts import ExperimentCounts, VariantCounts
from nextclick.experiments.report import build_report
from nextclick.experiments.spending import SpendingHistogram
from nextclick.experiments.totals import CountType, Totals, create_zero_counts
from nextclick.settings.variants import Variant

DAYS = 28


def simulate_daily_reports(seed, daily_visitors, lift=0.0, share=0.5):
    rng = np.random.default_rng(seed)
    variants = {"a": Variant(share=1 - share), "b": Variant(share=share)}
    counts = ExperimentCounts({name: VariantCounts() for name in variants})
    for _ in range(DAYS):
        in_b = rng.binomial(daily_visitors, share)
        for name, visitors, rate in (("a", daily_visitors - in_b, 0.1), ("b", in_b, 0.1 * (1 + lift))):
            visitor_counts = np.zeros((len(CountType), visitors))
            visitor_counts[CountType.SHOWN] = rng.geometric(0.2, visitors)
            visitor_counts[CountType.CLICKED] = rng.binomial(
                visitor_counts[CountType.SHOWN].astype(int), rng.beta(1, 4, visitors)
            )
            visitor_counts[CountType.BUYERS] = rng.random(visitors) < rate
            amounts = rng.lognormal(3, 1.2, int(visitor_counts[CountType.BUYERS].sum()))
            group = counts.variants[name]
            group.visitors += visitors
            sums, halves = (
                visitor_counts.sum(1) + group.overall.sums,
                visitor_counts @ visitor_counts.T / 2 + group.overall.half_products,
            )
            spending = group.overall.spending.get("", SpendingHistogram())
            for amount in amounts.tolist():
                spending.replace_amount(0, amount)
            group.overall = Totals(sums.tolist(), halves.tolist(), {"": spending}, int(sums[CountType.SHOWN]))
            group.placements = {"home": group.overall}
        yield build_report(counts, variants, "7d")


@pytest.mark.parametrize("share", [0.5, 0.05])
def test_false_positive_rate_is_bounded_under_repeated_testing(share):
    tests = [list(simulate_daily_reports(seed, 300, share=share)) for seed in range(200)]
    assert sum(any(any(day["winners"].values()) for day in test) for test in tests) <= 10
    assert sum(any(day["split_is_off"] for day in test) for test in tests) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_true_lift_is_detected_and_covered_by_interval(seed):
    reports = list(simulate_daily_reports(seed, 5_000, lift=0.1))
    assert reports[-1]["winners"]["conversion"] == "b" and reports[-1]["winners"]["click_through"] is None
    for report in reports:
        lift = report["variants"][1]["lift"]["conversion"]
        assert lift["low"] < 0.1 < lift["high"]


def test_totals_accumulate_cross_products_incrementally():
    rng, totals, visitors = np.random.default_rng(0), Totals(), [create_zero_counts() for _ in range(5)]
    for _ in range(200):
        totals.increment_count(
            visitors[rng.integers(5)], CountType(rng.integers(len(CountType))), rng.normal()
        )
    products = [[totals.get_product_sum(first, second) for second in CountType] for first in CountType]
    np.testing.assert_allclose(products, np.array(visitors).T @ np.array(visitors))


@pytest.mark.parametrize("sigma", [1, 1.5, 2])
def test_revenue_interval_covers_capped_mean_on_every_day(sigma):
    assert measure_revenue_miss_rate(sigma, run_count=100) <= 0.05
