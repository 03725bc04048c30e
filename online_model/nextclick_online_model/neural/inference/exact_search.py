"""Exact maximum inner product search."""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, select_top_k

_TILE_QUERIES, _TILE_ITEMS = 256, 1024


def search_exact(sessions: Array, vectors: Array, allowed_mask: Array, k: int) -> tuple[Array, Array]:
    """Return the top `k` allowed items by dot product, and their scores. Both are [sessions, k] and unordered."""
    items = np.full((len(sessions), 4 * k), -1, np.int32)
    scores = np.full(items.shape, -np.inf, np.float32)
    counts, thresholds = np.zeros(len(sessions), np.int64), np.full(len(sessions), -np.inf, np.float32)
    # Tiling keeps the scores in the CPU cache between the product and the selection.
    width = _TILE_ITEMS * (_TILE_QUERIES // max(min(len(sessions), _TILE_QUERIES), 1))
    for first in range(0, len(sessions), _TILE_QUERIES):
        rows = slice(first, first + _TILE_QUERIES)
        for start in range(0, len(vectors), width):
            tile = sessions[rows] @ vectors[start : start + width].T
            last = start + width >= len(vectors)
            _merge_top_k(
                tile, start, allowed_mask, k, last, items[rows], scores[rows], counts[rows], thresholds[rows]
            )
    return np.ascontiguousarray(items[:, :k]), np.ascontiguousarray(scores[:, :k])


@allocating_kernel
def _merge_top_k(
    tile: Array,
    start: int,
    allowed_mask: Array,
    k: int,
    last: bool,
    items: Array,
    scores: Array,
    counts: Array,
    thresholds: Array,
) -> None:
    chosen = np.empty(k, np.int32)
    for row in range(len(tile)):
        count, threshold = counts[row], thresholds[row]
        for column in range(tile.shape[1]):
            if tile[row, column] > threshold and allowed_mask[start + column]:
                items[row, count], scores[row, count] = start + column, tile[row, column]
                count += 1
                if count == items.shape[1]:
                    count, threshold = k, _compact_top_k(items[row], scores[row], chosen)
        if last and count > k:
            _compact_top_k(items[row], scores[row, :count], chosen)
        counts[row], thresholds[row] = count, threshold


@allocating_kernel
def _compact_top_k(items: Array, scores: Array, chosen: Array) -> np.float32:
    """Move the top `len(chosen)` entries to the front, and return their minimum score."""
    select_top_k(scores, len(chosen), chosen)
    best_items, best_scores = items[chosen], scores[chosen]
    threshold = best_scores[0]
    for index in range(len(chosen)):
        items[index], scores[index] = best_items[index], best_scores[index]
        threshold = min(threshold, best_scores[index])
    return threshold
