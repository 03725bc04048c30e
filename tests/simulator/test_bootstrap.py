import numpy as np
import pytest

from nextclick_simulator.bootstrap import (
    MAX_GROUPS,
    Interval,
    compute_bootstrap_interval,
    compute_multi_seed_interval,
)


@pytest.mark.parametrize("count", [500, 10 * MAX_GROUPS])
def test_interval_width_depends_on_session_count(count):
    # Ten identical targets per session carry no more information than one.
    hits = np.random.default_rng(0).random(count) < 0.5
    interval = compute_bootstrap_interval(hits.repeat(10), np.arange(count).repeat(10))
    assert interval.mean == pytest.approx(hits.mean())
    assert interval.high - interval.low == pytest.approx(2 * 1.96 * 0.5 / count**0.5, rel=0.12)


def test_paired_interval_detects_gain_despite_overlapping_intervals():
    random, sessions = np.random.default_rng(0), np.arange(500)
    worse = (random.random(500) < 0.5).astype(float)
    better = np.maximum(worse, random.random(500) < 0.04)
    assert compute_bootstrap_interval(better, sessions).low < compute_bootstrap_interval(worse, sessions).high
    assert compute_bootstrap_interval(better - worse, sessions).low > 0
    assert compute_bootstrap_interval(worse - worse, sessions) == Interval(0, 0, 0)


def test_periods_have_equal_weight():
    periods = np.repeat([0, 2], [90, 10])
    assert compute_bootstrap_interval(periods == 0, np.arange(100), periods).mean == 0.5


def test_single_session_has_no_interval():
    assert compute_bootstrap_interval([1, 0], np.array([3, 3])) == Interval(0.5, None, None)


def test_multi_seed_interval_limits_false_positives():
    random, sessions = np.random.default_rng(0), np.arange(400)

    def is_significant(seeds):
        first, second = (random.random((seeds, 400)) < random.normal(0.5, 0.08, (seeds, 1)) for _ in range(2))
        interval = compute_multi_seed_interval(first - second.astype(float), sessions)
        return not interval.low <= 0 <= interval.high

    assert sum(is_significant(1) for _ in range(100)) > 30
    assert sum(is_significant(3) for _ in range(100)) < 10
