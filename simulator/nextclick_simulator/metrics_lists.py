"""List-level metrics. Items and attribute values are integer indices, with -1 for missing."""

import numpy as np
from numpy.typing import NDArray

from nextclick_simulator.metrics import find_first_ranks

IntArray = NDArray[np.int64]

LOOKAHEADS = (3, 5, 10)
LOOKAHEAD_CUTOFF = 10


def find_match_ranks(lists: IntArray, targets: IntArray) -> NDArray[np.int16]:
    """Return the rank of each of `targets` [lists] in its row of `lists` [lists, positions]."""
    return find_first_ranks((lists == targets[:, None]) & (lists >= 0))


def compute_diversity(values: IntArray) -> NDArray[np.float64]:
    """Return the fraction of differing pairs in each row of `values` [lists, positions], or NaN without a pair."""
    ordered = np.sort(values, axis=1)
    known = ordered >= 0
    positions = np.arange(ordered.shape[1])
    run_starts = np.maximum.accumulate(positions * (np.diff(ordered, axis=1, prepend=-2) != 0), axis=1)
    equal_pairs = ((positions - run_starts) * known).sum(1)
    pairs = known.sum(1) * (known.sum(1) - 1) / 2
    return 1 - equal_pairs / np.where(pairs > 0, pairs, np.nan)


def compute_lookahead_metrics(
    lists: IntArray, following: IntArray
) -> dict[int, dict[str, NDArray[np.float32]]]:
    """Score the top of each of `lists` against the distinct items of the next 3, 5 and 10 clicks.

    `following` is [lists, 10], with at least one item per row.
    """
    # Item-major copies keep each comparison below on contiguous memory.
    top, ahead = (np.ascontiguousarray(part.T, np.int32) for part in (lists[:, :LOOKAHEAD_CUTOFF], following))
    discounts = (1 / np.log2(np.arange(len(top)) + 2)).astype(np.float32)
    reciprocals = 1 / np.arange(1, len(top) + 1, dtype=np.float32)
    relevant, target_counts = np.zeros(top.shape, bool), np.zeros(len(lists), np.int32)
    scores = {}
    for step, items in enumerate(ahead):
        is_new = (items >= 0) & (ahead[:step] != items).all(0)
        target_counts += is_new
        relevant |= (top == items) & is_new
        if step + 1 in LOOKAHEADS:
            hit_counts = relevant.sum(0, dtype=np.float32)
            scores[step + 1] = {
                "precision": hit_counts / len(top),
                "recall": hit_counts / target_counts.astype(np.float32),
                "ndcg": discounts @ relevant / discounts.cumsum()[np.minimum(target_counts, len(top)) - 1],
                "mrr": (reciprocals[:, None] * relevant).max(0),
            }
    return scores


def compute_pattern_density(nodes: NDArray[np.integer], adjacency: NDArray[np.bool_]) -> float | None:
    """Return the mean edges per node of `nodes` [P, 4] and `adjacency` [P, 4, 4]. A self-loop is one edge."""
    if not len(nodes):
        return None
    return float((np.triu(adjacency).sum((1, 2)) / (nodes >= 0).sum(1)).mean())
