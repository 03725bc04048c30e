"""The sliding window's sessions, stored so that expiry subtracts exactly the counts that they added."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nextclick_miner.graphlets.enumeration import Graphlets, find_graphlets
from nextclick_miner.storage.blocks import SessionBlock
from nextclick_miner.storage.serialization import decode_state, encode_state
from nextclick_miner.storage.staging import StagedStore

# Keys by block index: the block's sessions, and the end time of its next session to expire.
_SESSIONS, _DUE = "window/sessions/", "window/due/"
# A low-traffic stream produces tiny blocks, and each block has a fixed cost. Blocks of fewer than this many
# sessions are merged once there are this many of them.
_MERGE_THRESHOLD = 64
_MAX_OPEN_BLOCKS = 64


class ExpiredSessions(NamedTuple):
    block: int
    sessions: int
    graphlets: dict[str, Graphlets]


class _OpenBlock(NamedTuple):
    """A cached, partially expired block, sorted by session end time."""

    ends: np.ndarray
    graphlets: dict[str, Graphlets]


class Window:
    def __init__(self, blobs: StagedStore, next_block: int = 0) -> None:
        self.next_block = next_block
        self._blobs = blobs
        self._due = sorted(
            (int(end), int(name[len(_DUE) :])) for name, end in blobs.read_prefix(_DUE).items()
        )
        self._small: dict[int, SessionBlock] = {}
        self._open: dict[int, _OpenBlock] = {}

    def add_block(self, block: SessionBlock) -> None:
        block_index = self._write_block(block)
        if len(block.ends) < _MERGE_THRESHOLD:
            self._small[block_index] = block
        if len(self._small) >= _MERGE_THRESHOLD:
            self.merge_small_blocks()

    def expire_sessions(self, cutoff: int) -> Iterator[ExpiredSessions]:
        """Remove and yield the sessions that ended at or before `cutoff`."""
        while self._due and self._due[0][0] <= cutoff:
            due, block_index = heapq.heappop(self._due)
            self._small.pop(block_index, None)
            block = self._open.pop(block_index, None) or self._open_block(block_index, due)
            start, stop = np.searchsorted(block.ends, [due, cutoff + 1]).tolist()
            if stop == len(block.ends):
                self._delete_block(block_index)
            else:
                self._schedule_expiry(block_index, int(block.ends[stop]))
                self._open[block_index] = block
                if len(self._open) > _MAX_OPEN_BLOCKS:
                    del self._open[next(iter(self._open))]
            expired_graphlets = {
                name: found.slice_sessions(start, stop) for name, found in block.graphlets.items()
            }
            yield ExpiredSessions(block_index, stop - start, expired_graphlets)

    def sample_blocks(self, fraction: float) -> Iterator[SessionBlock]:
        """Yield about `fraction` of the blocks, evenly spaced over the window."""
        for due, block_index in sorted(self._due)[:: max(round(1 / fraction), 1)]:
            yield self._read_block(block_index, due)

    def merge_small_blocks(self) -> None:
        small, self._small = self._small, {}
        if len(small) > 1:
            self._due = sorted(due for due in self._due if due[1] not in small)
            for block_index in small:
                self._delete_block(block_index)
            self._write_block(SessionBlock.from_blocks(list(small.values())))

    def _write_block(self, block: SessionBlock) -> int:
        block_index, self.next_block = self.next_block, self.next_block + 1
        self._blobs[f"{_SESSIONS}{block_index:016d}"] = encode_state(block.downcast_codes())
        self._schedule_expiry(block_index, int(block.ends.min()))
        return block_index

    def _schedule_expiry(self, block_index: int, end: int) -> None:
        heapq.heappush(self._due, (end, block_index))
        self._blobs[f"{_DUE}{block_index:016d}"] = b"%d" % end

    def _delete_block(self, block_index: int) -> None:
        del self._blobs[f"{_SESSIONS}{block_index:016d}"], self._blobs[f"{_DUE}{block_index:016d}"]

    def _read_block(self, block_index: int, due: int) -> SessionBlock:
        return decode_state(self._blobs[f"{_SESSIONS}{block_index:016d}"], SessionBlock).select_since(due)

    def _open_block(self, block_index: int, due: int) -> _OpenBlock:
        block = self._read_block(block_index, due)
        graphlets = {name: find_graphlets(*column, block.offsets) for name, column in block.columns.items()}
        return _OpenBlock(block.ends, graphlets)
