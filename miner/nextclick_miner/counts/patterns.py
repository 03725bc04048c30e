"""Graphlet counts of one attribute, and the frequent and compact patterns derived from them.

A graphlet's count is its in-memory count plus its paged count. A value set is hot when all its counts are in
memory, and only hot sets can have frequent patterns. Its cell's upper bound limits the paged count, and the set
is paged in before its total could reach the support threshold.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct, field

from nextclick_miner.arrays import grow_array
from nextclick_miner.counts import kernels
from nextclick_miner.counts.journal import CountJournal
from nextclick_miner.counts.kernels import EMPTY, EXTENSION_COUNT, PAGES
from nextclick_miner.counts.pages import CountPages, PagesState
from nextclick_miner.counts.rows import GraphletCounts, ValueSets
from nextclick_miner.graphlets.enumeration import MASK, Graphlets, count_value_references, decode_keys
from nextclick_miner.graphlets.hash_table import COUNT, HashTable
from nextclick_miner.graphlets.shapes import PatternTable
from nextclick_miner.id_index import IdIndex
from nextclick_miner.storage.staging import StagedStore

# Below this support, nearly every graphlet would need a page lookup.
MIN_PAGED_SUPPORT = 4
_NO_KEYS = np.zeros((0, MASK + 1), np.int32)


class CountsState(Struct):
    prefix: str  # blob name prefix
    first_block: int  # earlier blocks of the window were not counted
    values: list[str] = []
    # Number of graphlets that contain each value.
    uses: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    journal: tuple[int, int] = (0, 0)
    pages: PagesState = field(default_factory=PagesState)
    raised_support: int = 0
    removed: int = 0  # graphlets removed since the threshold was last set


class PatternCounts:
    support: int  # effective threshold: `min_support`, or higher to respect `max_patterns`
    frequent: HashTable

    def __init__(self, blobs: StagedStore, state: CountsState, min_support: int, max_patterns: int) -> None:
        self.state, self.min_support, self.max_patterns = state, min_support, max_patterns
        self.values = IdIndex(state.values)
        self.graphlets = HashTable(by_nodes=True)
        self.pages = CountPages(blobs, f"{state.prefix}page/", state.pages)
        self._journal = CountJournal(blobs, f"{state.prefix}journal/", *state.journal)
        for part in self._journal.read_counts():
            part.add_to_table(self.graphlets)
        self._rebuild_patterns(state.raised_support)

    def add_graphlets(self, graphlets: Graphlets, max_rows: int | None) -> None:
        """Count `graphlets`, keeping at most `max_rows` counts in memory."""
        keys = graphlets.encode_keys(self.values)
        if len(self.state.uses) < len(self.values):
            self.state.uses = grow_array(self.state.uses, len(self.values))
        self._update_counts(keys, 1, max_rows)
        if len(self.frequent) > self.max_patterns:
            self._rebuild_patterns(_increase_support(self.support))

    def remove_graphlets(self, graphlets: Graphlets, max_rows: int | None) -> None:
        keys = graphlets.encode_keys(self.values, add_missing=False)
        self._update_counts(keys, -1, max_rows)
        values = keys[:, :MASK].ravel()
        self.values.release_indices(values[(self.state.uses[values] == 0) & (values >= 0)])
        self.state.removed += len(keys)
        # Lowering the threshold scans the whole table, so wait until enough removals amortize the scan.
        has_capacity = 2 * len(self.frequent) < self.max_patterns and self.support > self.min_support
        if has_capacity and 4 * self.state.removed > len(self.graphlets):
            self._rebuild_patterns(self.support * 4 // 5)

    def build_table(self, compact_only: bool) -> PatternTable:
        """Return the patterns sorted by descending support, then by values and mask."""
        rows = self.frequent.rows
        rows = rows.take(kernels.select_frequent_rows(rows, self.frequent.heads, compact_only), axis=0)
        labels, keys = decode_keys(self.values, rows)
        supports = rows[:, COUNT]
        order = _argsort_rows(supports.max(initial=0) - supports, *(keys.T + 1))
        keys, compact = keys.take(order, axis=0), (rows[:, EXTENSION_COUNT] == 0)[order]
        return PatternTable(labels, keys[:, :MASK], keys[:, MASK], supports[order], compact)

    def stage_changes(self) -> CountsState:
        """Stage the changed counts. The returned state must be written in the same commit."""
        self._journal.write_pending(self.graphlets)
        self.state.values, self.state.journal = self.values.names, (self._journal.first, self._journal.stop)
        return self.state

    def clear(self) -> None:
        self._journal.clear()
        for page in range(PAGES):
            self.pages.clear_page(page)

    def _update_counts(self, keys: np.ndarray, change: int, max_rows: int | None) -> None:
        if not len(keys):
            return
        if max_rows and max_rows < len(self.graphlets) + len(keys):
            self._page_out(max_rows // 2)
        self.state.uses += change * count_value_references(keys, len(self.values))
        self.graphlets.reserve_rows(len(keys))
        needs_page_in = np.zeros(len(keys), bool)
        self._run_kernel(
            lambda done: kernels.count_graphlets(
                self._get_kernel_arrays(), keys[done:], change, needs_page_in[done:]
            ),
            len(keys),
        )
        self._journal.record_changes(GraphletCounts.from_keys(keys, change), self.graphlets)
        if needs_page_in.any():
            self._page_in(np.zeros(0, int), keys[needs_page_in])

    def _page_out(self, rows_kept: int) -> None:
        """Evict all counts to the pages, except the hot sets whose total is near the support threshold."""
        sets = ValueSets.from_table(self.graphlets)
        is_complete = self._is_complete(sets)
        support = max(self.support, MIN_PAGED_SUPPORT)
        while (retained := is_complete & (sets.totals >= _compute_hot_threshold(support))).sum() > rows_kept:
            support = _increase_support(support)
        self.pages.append_sets(sets, ~retained)
        self.graphlets.clear()
        self._promote_sets(sets, retained)
        self._journal.request_snapshot()
        if support != self.support:
            self._rebuild_patterns(support)
        # Merging as many rows as were evicted removes expired counts at a constant amortized cost.
        self._page_in(self.pages.select_pages_to_merge(int((~retained).sum())), _NO_KEYS)

    def _page_in(self, pages: np.ndarray, requested: np.ndarray) -> None:
        """Load the `requested` value sets into memory, with the largest sets of their pages and of `pages`."""
        for sets in self.pages.merge_runs(pages, requested, _compute_hot_threshold(self.support)):
            self._journal.record_changes(self._promote_sets(sets, sets.marked), self.graphlets)
            self._derive_patterns(sets.select_keys(sets.marked))

    def _promote_sets(self, sets: ValueSets, selected: np.ndarray) -> GraphletCounts:
        changes = GraphletCounts.from_parts(
            [sets.select_counts(selected), GraphletCounts.from_hot_sets(sets.select_keys(selected))]
        ).sort_by_value_set()
        changes.add_to_table(self.graphlets)
        return changes

    def _rebuild_patterns(self, support: int) -> None:
        """Rederive all patterns, raising the threshold from `support` until at most `max_patterns` remain."""
        sets = ValueSets.from_table(self.graphlets)
        is_complete = self._is_complete(sets)
        self.support = max(support, self.min_support, MIN_PAGED_SUPPORT if len(self.pages) else 0)
        while True:
            self.frequent = HashTable(by_nodes=False)
            self._derive_patterns(
                sets.select_keys(is_complete & (sets.totals >= self.support)), limit=self.max_patterns
            )
            if len(self.frequent) <= self.max_patterns:
                break
            self.support = _increase_support(self.support)
        self.state.raised_support, self.state.removed = self.support * (self.support > self.min_support), 0
        # After the threshold is lowered, the pages may contain frequent patterns.
        needs_page_in = ~is_complete & (
            sets.totals + self.pages.get_upper_bounds(sets.rows.keys) >= self.support
        )
        self._page_in(self.pages.find_candidate_pages(self.support), sets.select_keys(needs_page_in))

    def _is_complete(self, sets: ValueSets) -> np.ndarray:
        return sets.marked | (self.pages.get_upper_bounds(sets.rows.keys) == EMPTY)

    def _derive_patterns(self, value_sets: np.ndarray, limit: float = np.inf) -> None:
        self._run_kernel(
            lambda done: kernels.derive_patterns(self._get_kernel_arrays(), value_sets[done:]),
            len(value_sets),
            limit,
        )

    def _run_kernel(self, loop: Callable[[int], int], steps: int, limit: float = np.inf) -> None:
        """Call `loop` until `steps` keys are processed, growing `frequent` each time that it returns early."""
        done = 0
        while done < steps and len(self.frequent) <= limit:
            self.frequent.reserve_rows(kernels.MAX_NEW_ROWS)
            done += loop(done)

    def _get_kernel_arrays(self) -> kernels.CountArrays:
        tables = self.graphlets.rows, self.graphlets.heads, self.frequent.rows, self.frequent.heads
        return kernels.CountArrays(*tables, self.pages.upper_bounds, len(self.pages) > 0, self.support)


def _increase_support(support: int) -> int:
    return support + max(support // 4, 1)


def _compute_hot_threshold(support: int) -> int:
    return max(support // 2, 1)


def _argsort_rows(*columns: np.ndarray) -> np.ndarray:
    """Argsort distinct rows of non-negative integers. Packing `columns` into 63-bit words saves sort passes."""
    words, free_bits = [], 0
    for column in columns:
        bits = int(column.max(initial=1)).bit_length()
        if bits > free_bits:
            words.append(np.zeros(len(column), np.int64))
            free_bits = 63
        words[-1] <<= bits
        words[-1] |= column
        free_bits -= bits
    return np.argsort(words[0]) if len(words) == 1 else np.lexsort(words[::-1])
