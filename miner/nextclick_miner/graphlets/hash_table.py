"""A chained hash table in two arrays, for kernels. A key is four value indices and an edge mask.

Row indices are stable, so other arrays can refer to them.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from nextclick_miner.arrays import grow_array
from nextclick_miner.graphlets.enumeration import MASK
from nextclick_miner.kernels import inline_kernel, kernel, small_kernel

# Columns: four nodes, the mask (0 in a free row), the chain's next row, and two payload columns.
NEXT, COUNT, EXTRA = 5, 6, 7
WIDTH = 8
BYTES_PER_ROW = 4 * (WIDTH + 1)
# `heads` holds the first row of each bucket's chain, then the first free row and the row count.
FREE, USED = -2, -1
PREFETCH_BATCH = 128  # keys per prefetch
_CACHED_ROWS = 1 << 14
Nodes = tuple[int, int, int, int]
# numba specializes a function for each integer width and literal argument, so kernels cast integers with this.
to_int64 = cast(Callable[[Any], int], np.int64)


class HashTable:
    """With `by_nodes`, all masks of a value set share a chain, so that one traversal finds them."""

    def __init__(self, by_nodes: bool, rows: np.ndarray | None = None) -> None:
        self.by_nodes = by_nodes
        self.rows = np.zeros((0, WIDTH), np.int32) if rows is None else rows
        self._resize_arrays(len(self.rows))

    def __len__(self) -> int:
        return int(self.heads[USED])

    def reserve_rows(self, row_count: int) -> None:
        if len(self) + row_count > len(self.rows):
            self._resize_arrays(len(self) + row_count)

    def clear(self) -> None:
        self.rows[:, MASK], self.heads[:] = 0, -1
        _rebuild_chains(self.rows, self.heads, self.by_nodes)

    def _resize_arrays(self, min_capacity: int) -> None:
        capacity = 1 << max(10, (min_capacity - 1).bit_length())
        self.rows = grow_array(self.rows, capacity)
        self.heads = np.full(capacity + 2, -1, np.int32)
        _rebuild_chains(self.rows, self.heads, self.by_nodes)


@inline_kernel
def get_nodes(rows: np.ndarray, row: int) -> Nodes:
    return rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3]


@small_kernel
def hash_nodes(nodes: Nodes, salt: int) -> int:
    bits = to_int64(salt)
    for node in nodes:
        bits = (bits + node) * 0x2545F4914F6CDD1D
        bits ^= bits >> 29
    return bits


@small_kernel
def compute_bucket(heads: np.ndarray, nodes: Nodes, salt: int) -> int:
    """Return the bucket of `nodes`. `salt` is the mask, or 0 in a `by_nodes` table."""
    return hash_nodes(nodes, salt) & (len(heads) - 3)


@small_kernel
def find_row(rows: np.ndarray, heads: np.ndarray, bucket: int, nodes: Nodes, mask: int) -> int:
    row = to_int64(heads[bucket])
    while row >= 0 and not (rows[row, MASK] == mask and has_nodes(rows, row, nodes)):
        row = rows[row, NEXT]
    return row


@small_kernel
def has_nodes(rows: np.ndarray, row: int, nodes: Nodes) -> bool:
    return (
        (rows[row, 0] == nodes[0])
        & (rows[row, 1] == nodes[1])
        & (rows[row, 2] == nodes[2])
        & (rows[row, 3] == nodes[3])
    )


@small_kernel
def insert_row(rows: np.ndarray, heads: np.ndarray, bucket: int, nodes: Nodes, mask: int) -> int:
    """Insert a key and return its row. The caller must have reserved capacity."""
    row = to_int64(heads[FREE])
    heads[FREE] = rows[row, NEXT]
    heads[USED] += 1
    rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3] = nodes
    rows[row, MASK], rows[row, NEXT], rows[row, COUNT], rows[row, EXTRA] = mask, heads[bucket], 0, 0
    heads[bucket] = row
    return row


@small_kernel
def delete_row(rows: np.ndarray, heads: np.ndarray, bucket: int, row: int) -> None:
    if heads[bucket] == row:
        heads[bucket] = rows[row, NEXT]
    else:
        previous = heads[bucket]
        while rows[previous, NEXT] != row:
            previous = rows[previous, NEXT]
        rows[previous, NEXT] = rows[row, NEXT]
    rows[row, MASK], rows[row, NEXT] = 0, heads[FREE]
    heads[FREE] = row
    heads[USED] -= 1


@kernel
def prefetch_chains(rows: np.ndarray, heads: np.ndarray, keys: np.ndarray, sink: np.ndarray) -> None:
    """Load the chains of `keys` into the CPU cache, in a `by_nodes` table.

    In a large table, every step of a lookup is a cache miss. Traversing many chains at once overlaps the
    misses.
    """
    if len(rows) <= _CACHED_ROWS:
        return
    for key in range(len(keys)):
        sink[key] = compute_bucket(heads, get_nodes(keys, key), to_int64(0))
    for key in range(len(keys)):
        sink[key] = heads[sink[key]]
    active_count = len(keys)
    while active_count:
        remaining_count = 0
        for chain in range(active_count):
            sink[remaining_count] = sink[chain]
            remaining_count += sink[chain] >= 0
        active_count = remaining_count
        for chain in range(active_count):
            sink[chain] = rows[sink[chain], NEXT]


@kernel
def _rebuild_chains(rows: np.ndarray, heads: np.ndarray, by_nodes: bool) -> None:
    """Link `rows` as if inserted in order: the last row heads its chain, and the first free row is used next."""
    heads[USED] = 0
    for row in range(len(rows)):
        mask = rows[row, MASK]
        if mask:
            bucket = compute_bucket(heads, get_nodes(rows, row), to_int64(0 if by_nodes else mask))
            rows[row, NEXT], heads[bucket] = heads[bucket], row
            heads[USED] += 1
    for row in range(len(rows) - 1, -1, -1):
        if not rows[row, MASK]:
            rows[row, NEXT], heads[FREE] = heads[FREE], row
