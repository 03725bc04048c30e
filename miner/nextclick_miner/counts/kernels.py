"""The kernels of `PatternCounts`.

A pattern's support is the sum of the counts of the graphlets on its values whose mask contains it. Most value
sets occur once, so only graphlets are counted until a set recurs. Each frequent pattern then has a row with its
support and its number of frequent one-edge extensions. It is compact while that number is zero.
"""

from typing import Any, NamedTuple

import numpy as np

from nextclick_miner.graphlets.enumeration import MASK
from nextclick_miner.graphlets.hash_table import (
    COUNT,
    EXTRA,
    NEXT,
    PREFETCH_BATCH,
    USED,
    Nodes,
    compute_bucket,
    delete_row,
    find_row,
    get_nodes,
    has_nodes,
    hash_nodes,
    insert_row,
    prefetch_chains,
    to_int64,
)
from nextclick_miner.graphlets.shapes import (
    IS_PATTERN,
    MASKS,
    MAX_SUBPATTERNS,
    PACKED_MASK,
    PACKED_SLOTS,
    PAIRS,
    SUBPATTERN_OFFSETS,
    SUBPATTERNS,
)
from nextclick_miner.kernels import kernel, lean_kernel, small_kernel

EXTENSION_COUNT = EXTRA
# Mask of a marker row: its value set has no counts in the pages. The mask contains no pattern.
HOT = len(MASKS)
# A value set's hash selects one cell of one page.
PAGES, CELLS_PER_PAGE = 1024, 1024
# The upper bound of an empty cell.
EMPTY = -1
# The maximum rows that one graphlet adds to `frequent`: its patterns, and their subpatterns on fewer values.
MAX_NEW_ROWS = 2 * MAX_SUBPATTERNS
_EDGE_BITS = len(PAIRS)


class CountArrays(NamedTuple):
    graphlets: np.ndarray
    graphlet_heads: np.ndarray
    frequent: np.ndarray
    frequent_heads: np.ndarray
    upper_bounds: np.ndarray  # per cell, an upper bound on the total count of any one value set
    paged: bool
    support: int


@kernel
def count_graphlets(state: CountArrays, keys: np.ndarray, change: int, needs_page_in: np.ndarray) -> int:
    """Add `change` (1 or -1) for each of `keys`. Return the number processed before `frequent` was full.

    Sets `needs_page_in` for the keys whose value set may have a frequent pattern once its paged counts are
    added.
    """
    graphlets, heads, frequent, frequent_heads = state[:4]
    upper_bounds, min_support = state.upper_bounds, state.support
    masks, counts = np.empty(HOT + 1, np.int32), np.empty(HOT + 1, np.int32)
    sink = np.empty(PREFETCH_BATCH, np.int32)
    for key in range(len(keys)):
        if frequent_heads[USED] + MAX_NEW_ROWS > len(frequent):
            return key
        if key % PREFETCH_BATCH == 0:
            prefetch_chains(graphlets, heads, keys[key : key + PREFETCH_BATCH], sink)
        nodes, mask = get_nodes(keys, key), to_int64(keys[key, MASK])
        bucket = compute_bucket(heads, nodes, to_int64(0))
        _update_count(graphlets, heads, bucket, nodes, mask, change)

        siblings = total = hot = 0
        row = to_int64(heads[bucket])
        while row >= 0:
            if has_nodes(graphlets, row, nodes):
                masks[siblings], counts[siblings] = graphlets[row, MASK], graphlets[row, COUNT]
                hot |= masks[siblings] == HOT
                total += counts[siblings] * (masks[siblings] != HOT)
                siblings += 1
            row = graphlets[row, NEXT]
        upper_bound = upper_bounds[compute_cell(nodes)] if state.paged and not hot else EMPTY
        if upper_bound != EMPTY:
            needs_page_in[key] = total + upper_bound >= min_support
        elif max(total, total - change) >= min_support:
            for subpattern_index in range(SUBPATTERN_OFFSETS[mask], SUBPATTERN_OFFSETS[mask + 1]):
                pattern, support = to_int64(SUBPATTERNS[subpattern_index]), 0
                for sibling in range(siblings):
                    support += counts[sibling] * (masks[sibling] & pattern == pattern)
                if max(support, support - change) >= min_support:
                    _set_support(frequent, frequent_heads, nodes, pattern, support * (support >= min_support))
    return len(keys)


@kernel
def derive_patterns(state: CountArrays, value_sets: np.ndarray) -> int:
    """Derive the patterns of `value_sets`, whose counts are all in memory. Return the number processed."""
    graphlets, heads, frequent, frequent_heads = state[:4]
    min_support = state.support
    supports = np.zeros(HOT, np.int64)
    for key in range(len(value_sets)):
        if frequent_heads[USED] + MAX_NEW_ROWS > len(frequent):
            return key
        nodes, union = get_nodes(value_sets, key), 0
        row = to_int64(heads[compute_bucket(heads, nodes, to_int64(0))])
        while row >= 0:
            mask = graphlets[row, MASK]
            if has_nodes(graphlets, row, nodes) and mask != HOT:
                union |= mask
                for subpattern_index in range(SUBPATTERN_OFFSETS[mask], SUBPATTERN_OFFSETS[mask + 1]):
                    supports[SUBPATTERNS[subpattern_index]] += graphlets[row, COUNT]
            row = graphlets[row, NEXT]
        for subpattern_index in range(SUBPATTERN_OFFSETS[union], SUBPATTERN_OFFSETS[union + 1]):
            pattern = to_int64(SUBPATTERNS[subpattern_index])
            if supports[pattern] >= min_support:
                _set_support(frequent, frequent_heads, nodes, pattern, supports[pattern])
            supports[pattern] = 0
    return len(value_sets)


@kernel
def add_counts(graphlets: np.ndarray, heads: np.ndarray, keys: np.ndarray, counts: np.ndarray) -> None:
    sink = np.empty(PREFETCH_BATCH, np.int32)
    for key in range(len(keys)):
        if key % PREFETCH_BATCH == 0:
            prefetch_chains(graphlets, heads, keys[key : key + PREFETCH_BATCH], sink)
        nodes = get_nodes(keys, key)
        bucket = compute_bucket(heads, nodes, to_int64(0))
        _update_count(graphlets, heads, bucket, nodes, to_int64(keys[key, MASK]), to_int64(counts[key]))


@kernel
def copy_counts(graphlets: np.ndarray, keys: np.ndarray, counts: np.ndarray) -> None:
    key = 0
    for row in range(len(graphlets)):
        if graphlets[row, MASK]:
            for column in range(MASK + 1):
                keys[key, column] = graphlets[row, column]
            counts[key] = graphlets[row, COUNT]
            key += 1


@kernel
def sum_value_sets(
    graphlets: np.ndarray,
    heads: np.ndarray,
    keys: np.ndarray,
    totals: np.ndarray,
    marked: np.ndarray,
    leads: np.ndarray,
) -> None:
    """Fill `totals`, `marked` and `leads`, the columns of `ValueSets`."""
    sink = np.empty(PREFETCH_BATCH, np.int32)
    for key in range(len(keys)):
        if key % PREFETCH_BATCH == 0:
            prefetch_chains(graphlets, heads, keys[key : key + PREFETCH_BATCH], sink)
        nodes = get_nodes(keys, key)
        row = to_int64(heads[compute_bucket(heads, nodes, to_int64(0))])
        while row >= 0:
            if has_nodes(graphlets, row, nodes):
                marked[key] |= graphlets[row, MASK] == HOT
                totals[key] += graphlets[row, COUNT] * (graphlets[row, MASK] != HOT)
                leads[key] = graphlets[row, MASK] == keys[key, MASK]
            row = graphlets[row, NEXT]


@kernel
def compute_cells(keys: np.ndarray) -> np.ndarray:
    cells = np.empty(len(keys), np.int32)
    for key in range(len(keys)):
        cells[key] = compute_cell(get_nodes(keys, key))
    return cells


@kernel
def compute_cell(nodes: Nodes) -> int:
    # Use the high bits: buckets use the low bits, and a page's value sets must be spread over all buckets.
    return hash_nodes(nodes, to_int64(0)) >> 40 & PAGES * CELLS_PER_PAGE - 1


@kernel
def select_frequent_rows(frequent: np.ndarray, heads: np.ndarray, compact_only: bool) -> np.ndarray:
    selected, selected_count = np.empty(heads[USED] + 1, np.int32), 0
    for row in range(len(frequent)):
        # Branchless, because the selection condition would often be mispredicted.
        selected[selected_count] = row
        selected_count += (frequent[row, MASK] != 0) & (frequent[row, EXTENSION_COUNT] * compact_only == 0)
    return selected[:selected_count]


@small_kernel
def _update_count(
    rows: np.ndarray, heads: np.ndarray, bucket: int, nodes: Nodes, mask: int, change: int
) -> None:
    row = find_row(rows, heads, bucket, nodes, mask)
    if row < 0:
        row = insert_row(rows, heads, bucket, nodes, mask)
    rows[row, COUNT] += change
    if not rows[row, COUNT]:
        delete_row(rows, heads, bucket, row)


@lean_kernel
def _set_support(frequent: np.ndarray, heads: np.ndarray, nodes: Nodes, pattern: int, support: int) -> None:
    """Set the support of `pattern`. A `support` of 0 marks it as infrequent."""
    bucket = compute_bucket(heads, nodes, pattern)
    row = find_row(frequent, heads, bucket, nodes, pattern)
    if row < 0:
        row = insert_row(frequent, heads, bucket, nodes, pattern)
    change = to_int64(support > 0) - to_int64(frequent[row, COUNT] > 0)
    frequent[row, COUNT] = support
    if not support and not frequent[row, EXTENSION_COUNT]:
        delete_row(frequent, heads, bucket, row)
    if change:
        _update_subpatterns(frequent, heads, nodes, pattern, change)


@lean_kernel
def _update_subpatterns(
    frequent: np.ndarray, heads: np.ndarray, nodes: Nodes, pattern: int, change: int
) -> None:
    """Add `change` to the extension count of each subpattern with one edge fewer.

    A subpattern that is not yet processed gets a row with zero support, so the order is irrelevant.
    """
    padded: tuple[Any, ...] = (*nodes, np.int32(-1))
    for bit in range(_EDGE_BITS):
        rest = pattern & ~(1 << bit)
        mask = PACKED_MASK[rest]
        if rest == pattern or not IS_PATTERN[mask]:
            continue
        kept = (
            padded[PACKED_SLOTS[rest, 0]],
            padded[PACKED_SLOTS[rest, 1]],
            padded[PACKED_SLOTS[rest, 2]],
            padded[PACKED_SLOTS[rest, 3]],
        )
        bucket = compute_bucket(heads, kept, mask)
        row = find_row(frequent, heads, bucket, kept, mask)
        if row < 0:
            row = insert_row(frequent, heads, bucket, kept, mask)
        frequent[row, EXTENSION_COUNT] += change
        if not frequent[row, EXTENSION_COUNT] and not frequent[row, COUNT]:
            delete_row(frequent, heads, bucket, row)
