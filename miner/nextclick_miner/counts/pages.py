"""Counts that exceed the memory budget, partitioned into pages by the hash of their values.

A page is a list of runs whose sum is its counts. New counts are appended as a run, without a read.
"""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field

from nextclick_miner.counts.kernels import CELLS_PER_PAGE, EMPTY, HOT, PAGES, compute_cells
from nextclick_miner.counts.rows import GraphletCounts, ValueSets
from nextclick_miner.graphlets.enumeration import MASK
from nextclick_miner.graphlets.hash_table import HashTable
from nextclick_miner.storage.serialization import decode_state, downcast_integers, encode_state
from nextclick_miner.storage.staging import StagedStore


class PagesState(Struct):
    runs: np.ndarray = field(default_factory=lambda: np.zeros(PAGES, np.int16))
    rows: np.ndarray = field(default_factory=lambda: np.zeros(PAGES, np.int32))
    next_to_merge: int = 0


class CountPages:
    def __init__(self, blobs: StagedStore, prefix: str, state: PagesState) -> None:
        self.state = state
        self._blobs, self._prefix = blobs, prefix
        # Per cell, an upper bound on the total count of any one value set.
        self.upper_bounds = np.full(PAGES * CELLS_PER_PAGE, EMPTY, np.int32)
        self._by_page = self.upper_bounds.reshape(PAGES, CELLS_PER_PAGE)
        for page in np.flatnonzero(state.runs).tolist():
            self._by_page[page] = decode_state(blobs[self._format_blob_name(page, "ceilings")], np.ndarray)

    def __len__(self) -> int:
        return int(self.state.rows.sum())

    def get_upper_bounds(self, keys: np.ndarray) -> np.ndarray:
        return self.upper_bounds[compute_cells(keys)]

    def find_candidate_pages(self, support: int) -> np.ndarray:
        """Return the pages that may contain a value set whose total is at least `support`."""
        return np.flatnonzero(self._by_page.max(axis=1) >= support)

    def append_sets(self, sets: ValueSets, evicted: np.ndarray) -> None:
        """Append the rows of `sets` selected by `evicted` to their pages."""
        rows = np.flatnonzero(evicted & (sets.rows.keys[:, MASK] != HOT))
        cells = compute_cells(sets.rows.keys)[rows]
        # A value set with a hot marker has no counts in its cell. Any other may be the cell's maximum.
        earlier = np.maximum(self.upper_bounds[cells], 0) * ~sets.marked[rows]
        np.maximum.at(self.upper_bounds, cells, np.maximum(sets.totals[rows] + earlier, 0))
        pages = (cells // CELLS_PER_PAGE).astype(np.int16)
        rows = rows[np.argsort(pages, kind="stable")]
        for page, part in enumerate(np.split(rows, np.bincount(pages, minlength=PAGES).cumsum()[:-1])):
            self._write_run(page, sets.rows.select_rows(part))

    def merge_runs(self, pages: np.ndarray, requested: np.ndarray, hot_threshold: int) -> Iterator[ValueSets]:
        """Merge into one run each of `pages` and each page that contains a `requested` value set.

        Removes the `requested` sets and those with a total of at least `hot_threshold`, and yields them as
        marked.
        """
        requested_pages, table = compute_cells(requested) // CELLS_PER_PAGE, HashTable(by_nodes=True)
        for page in np.union1d(pages, requested_pages).tolist():
            table.clear()
            for run in range(self.state.runs[page]):
                GraphletCounts.from_bytes(self._blobs[self._format_blob_name(page, run)]).add_to_table(table)
            GraphletCounts.from_hot_sets(requested[requested_pages == page]).add_to_table(table)
            self.clear_page(page)
            sets = ValueSets.from_table(table)
            sets.marked[sets.totals >= hot_threshold] = True
            cold = sets.select_counts(~sets.marked)
            np.maximum.at(self.upper_bounds, compute_cells(cold.keys), sets.totals[~sets.marked])
            self._write_run(page, cold)
            yield sets

    def select_pages_to_merge(self, row_count: int) -> np.ndarray:
        """Return the next pages to merge in round-robin order, with about `row_count` rows in total."""
        pages = np.roll(np.arange(PAGES), -self.state.next_to_merge)
        pages = pages[: np.searchsorted(self.state.rows[pages].cumsum(), row_count) + 1]
        self.state.next_to_merge = (int(pages[-1]) + 1) % PAGES
        return pages[self.state.runs[pages] > 1]

    def clear_page(self, page: int) -> None:
        if runs := self.state.runs[page]:
            for part in ("ceilings", *range(runs)):
                del self._blobs[self._format_blob_name(page, part)]
        self.state.runs[page], self.state.rows[page], self._by_page[page] = 0, 0, EMPTY

    def _write_run(self, page: int, counts: GraphletCounts) -> None:
        if len(counts.counts):
            self._blobs[self._format_blob_name(page, self.state.runs[page])] = counts.to_bytes()
            self._blobs[self._format_blob_name(page, "ceilings")] = encode_state(
                downcast_integers(self._by_page[page])
            )
            self.state.runs[page] += 1
            self.state.rows[page] += len(counts.counts)

    def _format_blob_name(self, page: int, part: object) -> str:
        return f"{self._prefix}{page:04d}/{part}"
