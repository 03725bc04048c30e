"""Top-k search over the int8-quantised vectors of the most popular items.

They fit in the CPU cache beside the other data that a request reads. Results are rescored exactly.
"""

from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, compute_dot, select_top_k

SEARCHED_ITEMS = 3072
# The product of these two norms bounds every partial sum, so the sums fit in int16.
_ITEM_NORM, _SESSION_NORM = 127, 224
_BLOCK = 4
_LANES = 128


class QuantizedVectors(NamedTuple):
    """`columns` [dimensions, items] holds the vectors of `items`, zero-padded to multiples of `_BLOCK` and
    `_LANES`.
    """

    items: Array
    columns: Array

    @classmethod
    def from_vectors(cls, vectors: Array, bestsellers: Array) -> "QuantizedVectors":
        items = bestsellers[:SEARCHED_ITEMS]
        items = items[items < len(vectors)]
        rounded = np.rint(vectors[items].T * _ITEM_NORM).astype(np.int8)
        padded = np.pad(rounded, ((0, -len(rounded) % _BLOCK), (0, -len(items) % _LANES)))
        return cls(items, np.ascontiguousarray(padded))


@allocating_kernel
def search_quantized(sessions: Array, items: Array, columns: Array, allowed_mask: Array, k: int) -> Array:
    """Return the approximate top-`k` allowed items by dot product, [sessions, k], unordered and padded with -1."""
    found, chosen = np.full((len(sessions), k), -1, np.int32), np.empty(max(k, _LANES), np.int32)
    sums, upper_bounds = np.empty(columns.shape[1], np.int16), np.full(columns.shape[1], -32768, np.int16)
    for index, item in enumerate(items):
        upper_bounds[index] = 32767 if allowed_mask[item] else -32768
    weights, lane_maxima = np.zeros(len(columns), np.int16), np.empty(_LANES, np.int16)
    indices, scores = np.empty(len(sums) + 1, np.int32), np.empty(max(len(sums), _LANES), np.float32)
    for row, session in enumerate(sessions):
        scale = _SESSION_NORM / np.sqrt(compute_dot(session, session) + 1e-20)
        for column in range(len(session)):
            weights[column] = np.rint(session[column] * scale)
        sums[:] = 0
        for first in range(0, len(columns), _BLOCK):
            a, b, c, d = weights[first], weights[first + 1], weights[first + 2], weights[first + 3]
            one, two, three, four = columns[first], columns[first + 1], columns[first + 2], columns[first + 3]
            for index in range(len(sums)):
                sums[index] += a * one[index] + b * two[index] + c * three[index] + d * four[index]
        # The k-th highest lane maximum is a lower bound that at least k items reach, and few more.
        lane_maxima[:] = -32767
        for first in range(0, len(sums), _LANES):
            block, block_bounds = sums[first : first + _LANES], upper_bounds[first : first + _LANES]
            for lane in range(len(block)):
                block[lane] = min(block[lane], block_bounds[lane])
                lane_maxima[lane] = max(lane_maxima[lane], block[lane])
        for lane in range(_LANES):
            scores[lane] = lane_maxima[lane]
        count, threshold = 0, np.int16(32767)
        for lane in chosen[: select_top_k(scores[:_LANES], k, chosen)]:
            threshold = min(threshold, lane_maxima[lane])
        for index in range(len(sums)):
            if sums[index] >= threshold:
                indices[count], scores[count] = index, sums[index]
                count += 1
        for column in range(select_top_k(scores[:count], k, chosen)):
            found[row, column] = items[indices[chosen[column]]]
    return found
