from fractions import Fraction

import numpy as np
import pytest

from nextclick_miner.graphlets.index import PatternIndex


def find_nearest_brute_force(nodes, supports, prefix, k):
    prefix_values = set(prefix) - {-1}
    sets = [set(row) - {-1} for row in nodes.tolist()]
    ranked = sorted(
        (-Fraction(len(prefix_values & values), len(prefix_values | values)), -supports[row], row)
        for row, values in enumerate(sets)
        if prefix_values & values
    )
    return ([row for *_, row in ranked] + [-1] * k)[:k]


@pytest.mark.parametrize(("seed", "patterns", "k"), [(0, 5, 12), (1, 300, 12), (2, 300, 1), (3, 60, 3)])
def test_find_nearest_matches_brute_force_jaccard(seed, patterns, k):
    rng = np.random.default_rng(seed)
    value_indices = rng.choice(2**31 - 1, 20, replace=False)
    hubs = 1 / np.arange(1, 16) / sum(1 / np.arange(1, 16))
    nodes = np.full((patterns, 4), -1, np.int32)
    for row in nodes:
        size = rng.integers(2, 5)
        row[:size] = rng.choice(value_indices[:15], size, replace=False, p=hubs)
    supports = rng.integers(2, 6, patterns)
    sessions = [rng.choice([*value_indices, -1, -1], rng.integers(0, 14)).tolist() for _ in range(25)]
    values = np.array([value for session in sessions for value in session])

    nearest = PatternIndex(nodes, supports).find_nearest(values, np.cumsum([0, *map(len, sessions)]), k)

    prefixes = [session[: end + 1] for session in sessions for end in range(len(session))]
    assert nearest.tolist() == [find_nearest_brute_force(nodes, supports, prefix, k) for prefix in prefixes]


def test_empty_index_returns_padding():
    index = PatternIndex(np.empty((0, 4), np.int32), np.empty(0, np.int32))
    assert index.find_nearest(np.array([3, 4]), np.array([0, 2]), k=2).tolist() == [[-1, -1], [-1, -1]]
