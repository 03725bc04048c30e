"""Persists the in-memory counts as a snapshot followed by each commit's deltas."""

from collections.abc import Iterator

from nextclick_miner.counts.rows import GraphletCounts
from nextclick_miner.graphlets.hash_table import HashTable
from nextclick_miner.storage.staging import StagedStore

_ROWS_PER_BLOB = 1 << 16


class CountJournal:
    def __init__(self, blobs: StagedStore, prefix: str, first: int = 0, stop: int = 0) -> None:
        self.first, self.stop = first, stop
        self._blobs, self._prefix = blobs, prefix
        self._rows = 0
        self._unwritten: list[GraphletCounts] | None = []  # None when a snapshot is due

    def read_counts(self) -> Iterator[GraphletCounts]:
        for index in range(self.first, self.stop):
            part = GraphletCounts.from_bytes(self._blobs[self._format_blob_name(index)])
            self._rows += len(part.counts)
            yield part

    def record_changes(self, changes: GraphletCounts, table: HashTable) -> None:
        self._rows += len(changes.counts)
        # A snapshot now costs no more than the accumulated deltas, and it bounds the time to open the store.
        if self._rows > 2 * len(table) + _ROWS_PER_BLOB:
            self.request_snapshot()
        elif self._unwritten is not None and len(changes.counts):
            self._unwritten.append(changes)

    def request_snapshot(self) -> None:
        self._unwritten = None

    def write_pending(self, table: HashTable) -> None:
        if self._unwritten is None:
            self.clear()
            self._unwritten, self._rows = [GraphletCounts.from_table(table)], len(table)
        if self._unwritten:
            changes, self._unwritten = GraphletCounts.from_parts(self._unwritten), []
            for start in range(0, len(changes.counts), _ROWS_PER_BLOB):
                part = GraphletCounts(*(column[start : start + _ROWS_PER_BLOB] for column in changes))
                self._blobs[self._format_blob_name(self.stop)] = part.to_bytes()
                self.stop += 1

    def clear(self) -> None:
        for index in range(self.first, self.stop):
            del self._blobs[self._format_blob_name(index)]
        self.first = self.stop

    def _format_blob_name(self, index: int) -> str:
        return f"{self._prefix}{index:012d}"
