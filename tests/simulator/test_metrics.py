import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick_simulator import metrics_lists
from nextclick_simulator.metrics import (
    build_rank_histogram,
    compute_accuracy,
    compute_gains,
    get_metric_names,
)
from nextclick_simulator.metrics_timeline import MAX_SPANS, Timeline


def test_accuracy_matches_known_values():
    names = ["hr@1", "hr@5", "mrr@5", "ndcg@5", "precision@5", "recall@5"]
    assert list(compute_accuracy(build_rank_histogram([1, 3, 0]), names).values()) == pytest.approx(
        [1 / 3, 2 / 3, 4 / 9, (1 + 1 / 2) / 3, 2 / 15, 2 / 3]
    )


def test_rank_beyond_cutoff_counts_as_miss():
    assert compute_gains([5, 6, 900], "hr@5").tolist() == [1, 0, 0]
    assert compute_accuracy(build_rank_histogram([20, 21]), ["hr@20"]) == {"hr@20": 0.5}


def test_accuracy_is_none_without_targets():
    assert compute_accuracy(build_rank_histogram([]), ["hr@20"]) == {"hr@20": None}


def test_metric_cutoffs_are_limited_to_k():
    assert get_metric_names(8, ["hr"]) == ["hr@5", "hr@8"]


def test_match_ranks_ignore_padding():
    assert metrics_lists.find_match_ranks(np.array([[4, -1], [4, 7]]), np.array([-1, 7])).tolist() == [0, 2]


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=8))
def test_diversity_equals_fraction_of_differing_pairs(values):
    pairs = [a != b for a, b in combinations([value for value in values if value >= 0], 2)]
    expected = sum(pairs) / len(pairs) if pairs else math.nan
    assert metrics_lists.compute_diversity(np.array([values]))[0] == pytest.approx(expected, nan_ok=True)


@given(st.permutations(range(14)), st.lists(st.integers(0, 13), min_size=1, max_size=10))
def test_lookahead_metrics_match_reference(listed, following):
    padded = following + [-1] * (10 - len(following))
    for count, scores in metrics_lists.compute_lookahead_metrics(
        np.array([listed]), np.array([padded])
    ).items():
        targets = set(following[:count])
        ranks = [rank for rank, item in enumerate(listed[:10], 1) if item in targets]
        ideal = sum(1 / math.log2(rank + 1) for rank in range(1, len(targets) + 1))
        assert {name: values[0] for name, values in scores.items()} == pytest.approx(
            {
                "precision": len(ranks) / 10,
                "recall": len(ranks) / len(targets),
                "ndcg": sum(1 / math.log2(rank + 1) for rank in ranks) / ideal,
                "mrr": 1 / ranks[0] if ranks else 0,
            },
            abs=1e-6,
        )


def test_pattern_density_counts_self_loop_once():
    adjacency = np.zeros((2, 4, 4), bool)
    adjacency[0, :2, :2] = True  # two loops and an edge, on two nodes
    adjacency[1, :3, :3] = ~np.eye(3, dtype=bool)
    nodes = np.array([[0, 1, -1, -1], [0, 1, 2, -1]])
    assert metrics_lists.compute_pattern_density(nodes, adjacency) == (1.5 + 1) / 2


def test_timeline_is_bounded_and_independent_of_batching():
    times = np.arange(20_000) * 3_600_000
    ranks = (np.arange(20_000) < 10_000).astype(np.int64)
    single_batch, merged = Timeline(), Timeline()
    single_batch.add_ranks(times, ranks)
    for start in range(0, 20_000, 3_000):
        part = Timeline()
        part.add_ranks(times[start : start + 3_000], ranks[start : start + 3_000])
        merged.merge(part)
    assert merged == single_batch
    assert MAX_SPANS / 2 <= len(single_batch.spans) <= MAX_SPANS

    rolling = [point["hr@20"] for point in single_batch.compute_points(["hr@20"])]
    middle = len(rolling) // 2
    assert rolling[middle - 2] == pytest.approx(1)
    assert 0.5 < rolling[middle + 3] < 1
    assert rolling[-1] == pytest.approx(0, abs=1e-9)
