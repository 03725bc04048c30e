"""Retrieves the nearest patterns for every session prefix, by Jaccard similarity of the value sets.

Among patterns of one size, the nearest share the most values, regardless of the session's size. A session
therefore keeps its top k per size. A new value affects only the patterns that contain it: those that also
contain an earlier value, and the k others with the highest support. A hub's long posting list is never scanned
in full.
"""

import numpy as np

from nextclick_miner.graphlets.shapes import MAX_NODES
from nextclick_miner.kernels import kernel

_SLOT_PAIRS = np.triu_indices(MAX_NODES, 1)
_SIZES = MAX_NODES + 1


class PatternIndex:
    """An inverted index of patterns. Immutable, and therefore thread-safe."""

    def __init__(self, nodes: np.ndarray, supports: np.ndarray, first_row: int = 0) -> None:
        """Index `nodes`: int32[P, 4] non-negative value indices, padded with -1. Rows start at `first_row`."""
        # Internally, a pattern is identified by its support rank, and a value by its index in `_values`.
        order = np.argsort(-np.asarray(supports, np.int64), kind="stable")
        self._rows, ranked = first_row + order, np.asarray(nodes, np.int64).reshape(-1, MAX_NODES)[order]
        present = ranked >= 0
        self._values, value_indices = np.unique(ranked[present], return_inverse=True)
        count = len(self._values)
        self._nodes = np.full(ranked.shape, count)
        self._nodes[present] = value_indices
        self._sizes = present.sum(axis=1)

        ranks = present.nonzero()[0]
        singles = _build_postings(value_indices * _SIZES + self._sizes[ranks], ranks)
        first, second = (self._nodes[:, slots] for slots in _SLOT_PAIRS)
        low, high = np.minimum(first, second), np.maximum(first, second)
        pairs = _build_postings((low * count + high)[high < count], (high < count).nonzero()[0])
        self._postings = *singles, *pairs

    def find_nearest(self, values: np.ndarray, offsets: np.ndarray, k: int = 12) -> np.ndarray:
        """Return int32[T, k]: for each click, the pattern rows nearest to the session prefix that ends there.

        `values` is int32[T], with -1 for unknown, and `offsets` is int64[S + 1]. Ties are broken by higher
        support, then by lower row. Patterns with no shared value are omitted, and -1 pads.
        """
        values, offsets = np.array(values, np.int64), np.array(offsets, np.int64)
        return _search_nearest(
            values, offsets, k, self._values, self._nodes, self._sizes, self._rows, *self._postings
        )


def _build_postings(keys: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(keys, kind="stable")
    return keys[order], ranks[order]


@kernel
def _search_nearest(
    values: np.ndarray,
    offsets: np.ndarray,
    k: int,
    known: np.ndarray,
    nodes: np.ndarray,
    sizes: np.ndarray,
    rows: np.ndarray,
    single_keys: np.ndarray,
    single_ranks: np.ndarray,
    pair_keys: np.ndarray,
    pair_ranks: np.ndarray,
) -> np.ndarray:
    for offset in offsets:
        if not 0 <= offset <= len(values):
            raise ValueError("offsets must lie within values")
    nearest = np.full((len(values), k), -1, np.int32)
    if not (k and len(rows)):
        return nearest
    in_session = np.zeros(len(known) + 1, np.int8)
    distinct, value_indices = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
    # Per pattern size, best first: shared value count << 32 | ~rank. Zero marks an empty entry.
    best = np.zeros((_SIZES, k + 1), np.int64)
    cursors = np.zeros(_SIZES, np.int64)
    for session in range(len(offsets) - 1):
        best[:] = 0
        distinct_count = known_count = 0
        for click in range(offsets[session], offsets[session + 1]):
            value = values[click]
            new = value >= 0
            for earlier in range(distinct_count):
                new &= distinct[earlier] != value
            if not new:
                for column in range(k if distinct_count else 0):
                    nearest[click, column] = nearest[click - 1, column]
                continue
            distinct[distinct_count] = value
            distinct_count += 1
            value_index = _find_lower_bound(known, value)
            if value_index < len(known) and known[value_index] == value:
                in_session[value_index] = 1
                for earlier in range(known_count):
                    key = min(value_index, value_indices[earlier]) * len(known) + max(
                        value_index, value_indices[earlier]
                    )
                    _update_top_k(pair_keys, pair_ranks, key, len(pair_keys), nodes, sizes, in_session, best)
                for size in range(1, _SIZES):
                    _update_top_k(
                        single_keys,
                        single_ranks,
                        value_index * _SIZES + size,
                        k,
                        nodes,
                        sizes,
                        in_session,
                        best,
                    )
                value_indices[known_count] = value_index
                known_count += 1
            _merge_top_k(best, cursors, distinct_count, rows, nearest[click])
        for earlier in range(known_count):
            in_session[value_indices[earlier]] = 0
    return nearest


@kernel
def _find_lower_bound(ascending: np.ndarray, value: int) -> int:
    # np.searchsorted is slow to compile.
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low


@kernel
def _update_top_k(
    keys: np.ndarray,
    ranks: np.ndarray,
    key: int,
    limit: int,
    nodes: np.ndarray,
    sizes: np.ndarray,
    in_session: np.ndarray,
    best: np.ndarray,
) -> None:
    """Insert or promote in `best` the first `limit` patterns of the posting list of `key`."""
    last = best.shape[1] - 2
    start = _find_lower_bound(keys, key)
    for entry in range(start, min(start + limit, len(keys))):
        if keys[entry] != key:
            return
        rank = ranks[entry]
        size, shared = sizes[rank], 0
        for slot in range(MAX_NODES):
            shared += in_session[nodes[rank, slot]]
        score = shared << 32 | ~rank & 0xFFFFFFFF
        if score <= best[size, last]:
            continue
        position = 0
        while position < last and best[size, position] and (best[size, position] ^ score) & 0xFFFFFFFF:
            position += 1
        while position and best[size, position - 1] < score:
            best[size, position] = best[size, position - 1]
            position -= 1
        best[size, position] = score


@kernel
def _merge_top_k(
    best: np.ndarray, cursors: np.ndarray, distinct: int, rows: np.ndarray, nearest: np.ndarray
) -> None:
    cursors[:] = 0
    for column in range(len(nearest)):
        top_size, top_rank, top_shared, top_union = 0, 0, 0, 1
        for size in range(1, _SIZES):
            score = best[size, cursors[size]]
            shared, rank = score >> 32, ~score & 0xFFFFFFFF
            union = distinct + size - shared
            advantage = shared * top_union - top_shared * union
            if advantage > 0 or (advantage == 0 and rank < top_rank):
                top_size, top_rank, top_shared, top_union = size, rank, shared, union
        if top_shared == 0:
            return
        nearest[column] = rows[top_rank]
        cursors[top_size] += 1
