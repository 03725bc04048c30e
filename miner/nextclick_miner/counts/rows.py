"""Graphlet counts as plain arrays, for transfer between the hash table and the store."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nextclick_miner.counts import kernels
from nextclick_miner.graphlets.enumeration import MASK
from nextclick_miner.graphlets.hash_table import HashTable
from nextclick_miner.storage.serialization import decode_state, downcast_integers, encode_state


class GraphletCounts(NamedTuple):
    keys: np.ndarray  # int32[G, 5]
    counts: np.ndarray  # int32[G]; negative for expired sessions

    @classmethod
    def from_keys(cls, keys: np.ndarray, count: int) -> Self:
        return cls(keys, np.full(len(keys), count, np.int32))

    @classmethod
    def from_hot_sets(cls, value_sets: np.ndarray) -> Self:
        keys = value_sets.copy()
        keys[:, MASK] = kernels.HOT
        return cls.from_keys(keys, 1)

    @classmethod
    def from_table(cls, table: HashTable) -> Self:
        counts = cls(np.empty((len(table), MASK + 1), np.int32), np.empty(len(table), np.int32))
        kernels.copy_counts(table.rows, *counts)
        return counts

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(*(column.astype(np.int32) for column in decode_state(data, tuple[np.ndarray, np.ndarray])))

    def to_bytes(self) -> bytes:
        return encode_state([downcast_integers(column) for column in self])

    def select_rows(self, rows: np.ndarray) -> GraphletCounts:
        return GraphletCounts(self.keys.take(rows, axis=0), self.counts[rows])

    def sort_by_value_set(self) -> GraphletCounts:
        """Return the rows with each value set contiguous, which makes chain traversal cache-friendly."""
        return self.select_rows(np.lexsort(self.keys[:, :MASK].T))

    def add_to_table(self, table: HashTable) -> None:
        table.reserve_rows(len(self.counts))
        kernels.add_counts(table.rows, table.heads, self.keys, self.counts)


class ValueSets(NamedTuple):
    """A table's count rows, each annotated with aggregates of its value set."""

    rows: GraphletCounts
    totals: np.ndarray  # sum of the value set's counts over all masks
    marked: np.ndarray  # whether the value set has a hot marker
    leads: np.ndarray  # true for one row of each set

    @classmethod
    def from_table(cls, table: HashTable) -> Self:
        sets = cls(
            GraphletCounts.from_table(table), np.zeros(len(table), np.int32), *np.zeros((2, len(table)), bool)
        )
        kernels.sum_value_sets(table.rows, table.heads, sets.rows.keys, *sets[1:])
        return sets

    def select_counts(self, selected: np.ndarray) -> GraphletCounts:
        return self.rows.select_rows(np.flatnonzero(selected & (self.rows.keys[:, MASK] != kernels.HOT)))

    def select_keys(self, selected: np.ndarray) -> np.ndarray:
        """Return one key for each value set in `selected`."""
        return self.rows.keys[selected & self.leads]
