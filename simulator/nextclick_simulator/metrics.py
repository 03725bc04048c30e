"""Accuracy metrics computed from ranks.

A rank is the target's one-based position in a list produced before the target was known, or 0 for a miss.
Scores are not used, so neither ties nor NaN can favour a target.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

MISS = 0
CUTOFFS = (5, 10, 20)
DEPTH = max(CUTOFFS)
METRICS = ("hr", "mrr", "ndcg", "precision", "recall")


def find_rank(target: str, item_ids: Sequence[str]) -> int:
    return item_ids.index(target) + 1 if target in item_ids else MISS


def find_first_ranks(matches: NDArray[np.bool_]) -> NDArray[np.int16]:
    """Return the rank of the first true entry in each row of `matches` [lists, positions]."""
    return np.where(matches.any(1), matches.argmax(1) + 1, MISS).astype(np.int16)


def compute_gains(ranks: ArrayLike, metric: str) -> NDArray[np.float64]:
    """Return the per-target values whose mean is `metric`, such as "mrr@20"."""
    name, _, cutoff = metric.partition("@")
    positions = np.arange(1.0, int(cutoff) + 1)
    gain_by_rank = {
        "hr": np.ones_like(positions),
        "recall": np.ones_like(positions),
        "precision": np.ones_like(positions) / len(positions),
        "mrr": 1 / positions,
        "ndcg": 1 / np.log2(positions + 1),
    }[name]
    return np.concatenate([[0.0], gain_by_rank, [0.0]])[
        np.minimum(np.asarray(ranks, np.int64), len(positions) + 1)
    ]


def build_rank_histogram(ranks: ArrayLike) -> NDArray[np.int64]:
    """Count the targets at each rank up to DEPTH. Histograms are additive across batches."""
    ranks = np.asarray(ranks, np.int64)
    return np.bincount(np.where(ranks > DEPTH, MISS, ranks), minlength=DEPTH + 1)


def get_metric_names(k: int = DEPTH, metrics: Sequence[str] = METRICS[:3]) -> list[str]:
    """Return the metric names that lists of `k` items support, by ascending cutoff."""
    cutoffs = sorted({min(cutoff, k) for cutoff in CUTOFFS})
    return [f"{name}@{cutoff}" for cutoff in cutoffs for name in metrics]


def compute_accuracy(
    counts: NDArray[np.int64] | NDArray[np.float64], names: Sequence[str]
) -> dict[str, float | None]:
    """Compute the metrics `names` from the rank histogram `counts`. Each is None if there are no targets."""
    total, ranks = counts.sum(), np.arange(len(counts))
    return {name: float(counts @ compute_gains(ranks, name) / total) if total else None for name in names}
