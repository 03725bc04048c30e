"""Confidence intervals that resample whole sessions, because a session's targets are not independent."""

import math
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 1_000
# Above this count, sessions are randomly assigned to this many groups, and the groups are resampled. The variance
# is unchanged, and the cost is independent of the session count.
MAX_GROUPS = 4_000


class Interval(msgspec.Struct, frozen=True):
    """A mean and its 95% percentile interval. `low` and `high` are None for a single session."""

    mean: float
    low: float | None
    high: float | None


def compute_bootstrap_interval(
    values: ArrayLike,
    sessions: NDArray[np.integer],
    periods: NDArray[np.integer] | None = None,
    seed: int = 0,
) -> Interval:
    """Bootstrap the mean of `values`, one per target. With `periods`, use the unweighted mean of period means.

    `sessions` and `periods` are zero-based indices. Requires at least one target.
    """
    present = np.flatnonzero(np.bincount(sessions))
    groups = min(len(present), MAX_GROUPS)
    group_by_session = np.zeros(present[-1] + 1, np.int64)
    group_by_session[present] = np.random.default_rng(seed).permutation(len(present)) % groups
    period_count = 1 if periods is None else int(periods.max()) + 1
    cells = group_by_session[sessions] * period_count + (0 if periods is None else periods)
    sums = np.bincount(cells, np.asarray(values, np.float64), groups * period_count).reshape(groups, -1)
    counts = np.bincount(cells, minlength=groups * period_count).reshape(groups, -1).astype(np.float64)
    mean = float(_average_period_means(sums.sum(0), counts.sum(0)))
    if groups == 1:
        return Interval(mean, None, None)
    draws = _draw_resamples(groups, seed)
    low, high = np.quantile(_average_period_means(draws @ sums, draws @ counts), [0.025, 0.975]).tolist()
    return Interval(mean, low, high)


def compute_multi_seed_interval(
    values: NDArray[np.float64],
    sessions: NDArray[np.integer],
    periods: NDArray[np.integer] | None = None,
    seed: int = 0,
) -> Interval:
    """Return an interval for `values` [seeds, targets] that covers both session and seed variance.

    Each half-width is the root sum of squares of the bootstrap's and of Student's t interval for the seed
    means. To compare two models, pass the difference of their values.
    """
    interval = compute_bootstrap_interval(values.mean(0), sessions, periods, seed)
    if len(values) == 1 or interval.low is None or interval.high is None:
        return interval
    from scipy.special import stdtrit

    periods = np.zeros(len(sessions), np.int64) if periods is None else periods
    sums = np.array([np.bincount(periods, row) for row in values], np.float64)
    means = _average_period_means(sums, np.bincount(periods).astype(np.float64))
    seed_half_width = stdtrit(len(means) - 1, 0.975) * means.std(ddof=1) / math.sqrt(len(means))
    below, above = (
        math.hypot(interval.mean - side, seed_half_width) for side in (interval.low, interval.high)
    )
    return Interval(interval.mean, interval.mean - below, interval.mean + above)


def _average_period_means(sums: NDArray[np.float64], counts: NDArray[np.float64]) -> NDArray[np.float64]:
    return (sums / np.maximum(counts, 1)).sum(-1) / (counts > 0).sum(-1)


@lru_cache(maxsize=1)
def _draw_resamples(groups: int, seed: int) -> NDArray[np.float64]:
    """Return [RESAMPLES, groups]: the number of times each group is drawn."""
    random = np.random.default_rng([seed, 1])
    return np.array(
        [np.bincount(random.integers(groups, size=groups), minlength=groups) for _ in range(RESAMPLES)], float
    )
