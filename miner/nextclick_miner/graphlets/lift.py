"""Pattern lift: observed support over the support expected from independent edges."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

from nextclick_miner.graphlets.enumeration import find_steps
from nextclick_miner.graphlets.shapes import PAIRS, PatternTable
from nextclick_miner.storage.blocks import SessionBlock


def compute_pattern_lifts(
    table: PatternTable, attribute: str, sample: Iterable[SessionBlock], session_count: int
) -> np.ndarray:
    """Return each pattern's support over its expected support in `session_count` sessions.

    Edge frequencies come from `sample`. The expectation is smoothed by 1, or the rarest patterns would always
    rank first.
    """
    code_of = {label: code for code, label in enumerate(table.labels)}
    base, sampled, edge_counts = len(table.labels), 0, Counter[int]()
    for block in sample:
        sampled += len(block.ends)
        if column := block.columns.get(attribute):
            codes = np.array([code_of.get(label, -1) for label in column.labels], np.int64)
            pairs = codes[find_steps(*column, block.offsets, loops=True).keys[:, :2]]
            edge_counts.update((pairs @ [base, 1])[(pairs >= 0).all(axis=1)].tolist())
    expected = np.full(len(table.masks), float(session_count))
    for bit, (first, second) in enumerate(PAIRS):
        rows = np.flatnonzero(table.masks >> bit & 1)
        edges = table.nodes[rows, first].astype(np.int64) * base + table.nodes[rows, second]
        expected[rows] *= np.array([edge_counts[edge] for edge in edges.tolist()]) / max(sampled, 1)
    return table.supports / (expected + 1)


def filter_near_duplicates(table: PatternTable, rows: Iterable[int]) -> Iterator[int]:
    """Yield `rows`, skipping each pattern that shares two values with one already yielded."""
    used_pairs: set[tuple[int, int]] = set()
    for row in rows:
        pairs = set(combinations([node for node in table.nodes[row].tolist() if node >= 0], 2))
        if used_pairs.isdisjoint(pairs):
            used_pairs |= pairs
            yield row
