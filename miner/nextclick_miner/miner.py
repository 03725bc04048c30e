"""Frequent and compact attribute patterns over a sliding window of closed sessions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from nextclick_miner.clock import NEVER, TrafficClock, hash_visitor_ids
from nextclick_miner.counts.patterns import CountsState, PatternCounts
from nextclick_miner.graphlets.enumeration import Graphlets, find_graphlets
from nextclick_miner.graphlets.hash_table import BYTES_PER_ROW
from nextclick_miner.graphlets.lift import compute_pattern_lifts
from nextclick_miner.graphlets.shapes import NO_PATTERNS, Pattern, PatternTable, decode_edges
from nextclick_miner.settings import PatternSettings
from nextclick_miner.storage.blocks import AttributeColumn, SessionBlock, Value
from nextclick_miner.storage.migration import drain_format_1_blocks
from nextclick_miner.storage.serialization import decode_state, encode_state, read_format
from nextclick_miner.storage.staging import StagedStore
from nextclick_miner.storage.store import FORMAT, PatternStore
from nextclick_miner.storage.window import Window

_STATE = "state"
_LIFT_SAMPLE = 200_000  # sessions
_DEFAULTS = PatternSettings()


class MinedBatch(NamedTuple):
    """The result of mining one batch of sessions, in input order."""

    block: SessionBlock
    graphlets: dict[str, Graphlets]
    times: np.ndarray  # int64[S]: the clock at each session's close
    visitors: np.ndarray  # int32[S]: see `hash_visitor_ids`
    clock: TrafficClock
    window_ms: int | None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.block.offsets)


class _MinerState(Struct):
    format: int = FORMAT
    clock: TrafficClock = field(default_factory=TrafficClock)
    horizon: int = NEVER
    sessions: int = 0
    next_block: int = 0
    oversized_sessions: int = 0
    attributes: dict[str, CountsState] = {}


class Miner:
    """Counts patterns in the sessions that ended within the last `window_ms` of active event time.

    `window_ms`, `min_support` and `settings` may differ from those that `store` was written with.
    """

    def __init__(
        self,
        window_ms: int | None,
        min_support: int = 2,
        store: PatternStore | None = None,
        settings: PatternSettings = _DEFAULTS,
    ) -> None:
        if min_support < 1:
            raise ValueError(f"min_support is {min_support}; it must be at least 1")
        self.window_ms, self.min_support, self.settings = window_ms, min_support, settings
        self._blobs = StagedStore(store)
        self._state = _MinerState()
        if (stored := self._blobs.get(_STATE)) is not None:
            read_format(stored, FORMAT, "The miner's state")
            self._state = decode_state(stored, _MinerState)
        self._window = Window(self._blobs, self._state.next_block)
        self._counts = {name: self._open_counts(state) for name, state in self._state.attributes.items()}
        for block in drain_format_1_blocks(self._blobs):
            self._add_block(block, np.zeros(len(block.ends), np.int32))
        self._expire_sessions()

    @property
    def attributes(self) -> list[str]:
        return list(self._counts)

    @property
    def sessions(self) -> int:
        return self._state.sessions

    @property
    def store(self) -> PatternStore | None:
        return self._blobs.store

    def add_sessions(
        self,
        ends: Sequence[int],
        offsets: np.ndarray,
        values: Mapping[str, Sequence[Value]],
        visitor_ids: Sequence[str | None] | None = None,
    ) -> MinedBatch:
        """Mine a batch. Session s owns entries offsets[s]:offsets[s + 1] of each attribute in `values`."""
        visitors = np.zeros(len(ends), np.int32) if visitor_ids is None else hash_visitor_ids(visitor_ids)
        return self._add_block(SessionBlock.from_values(ends, offsets, values), visitors)

    def get_compact_patterns(self, attribute: str) -> PatternTable:
        return self._build_table(attribute, compact_only=True)

    def get_frequent_patterns(self, attribute: str) -> PatternTable:
        return self._build_table(attribute, compact_only=False)

    def iter_patterns(self, attribute: str, compact_only: bool = True) -> Iterator[Pattern]:
        """Yield the patterns of `attribute` in descending order of support."""
        table = self._build_table(attribute, compact_only)
        for nodes, mask, support, compact in zip(*(column.tolist() for column in table[1:]), strict=True):
            yield Pattern(decode_edges(table.labels, nodes, mask), support, compact)

    def compute_lifts(self, attribute: str, table: PatternTable) -> np.ndarray:
        """Return the lift of each pattern in `table`, estimated from a sample of the window."""
        sample = self._window.sample_blocks(_LIFT_SAMPLE / max(self.sessions, 1))
        return compute_pattern_lifts(table, attribute, sample, self.sessions)

    def get_effective_support(self, attribute: str) -> int:
        """Return `min_support`, or the higher threshold that keeps `attribute` within `max_patterns`."""
        return self._counts[attribute].support if attribute in self._counts else self.min_support

    def drop_attribute(self, attribute: str) -> None:
        """Delete the counts of `attribute`. If it is mined again, its counts start from zero."""
        if attribute in self._counts:
            self._counts.pop(attribute).clear()
            # If merged later, the old blocks would get an index that marks them as included in the new counts.
            self._window.merge_small_blocks()

    def get_sizes(self) -> dict[str, int]:
        counts = self._counts.values()
        return {
            "window_sessions": self.sessions,
            "graphlets": sum(len(attribute_counts.graphlets) for attribute_counts in counts),
            "paged_graphlets": sum(len(attribute_counts.pages) for attribute_counts in counts),
            "frequent_patterns": sum(len(attribute_counts.frequent) for attribute_counts in counts),
            "pattern_support": max(
                (attribute_counts.support for attribute_counts in counts), default=self.min_support
            ),
            "oversized_sessions": self._state.oversized_sessions,
            "pattern_values": sum(len(attribute_counts.values.indices) for attribute_counts in counts),
        }

    def commit(
        self, extra: Mapping[str, bytes | None] | None = None, into: PatternStore | None = None
    ) -> None:
        """Write the changes since the last commit and the `extra` blobs in one synced batch.

        With `into`, replace that store's window with a full copy instead, and leave `self.store` unchanged.
        """
        self._state.attributes = {name: counts.stage_changes() for name, counts in self._counts.items()}
        self._state.next_block = self._window.next_block
        self._blobs[_STATE] = encode_state(self._state)
        if into is None or into is self.store:
            self._blobs.commit(extra or {})
        else:
            self._blobs.copy_into(into, extra or {})

    def detach_store(self) -> None:
        """Load all stored blobs into memory, so that the store can be closed."""
        self._blobs.detach_store()

    def _add_block(self, block: SessionBlock, visitors: np.ndarray) -> MinedBatch:
        graphlets = {
            name: self._extract_graphlets(column, block.offsets) for name, column in block.columns.items()
        }
        clock, times = self._state.clock, block.ends
        if len(block.ends):
            for name in [name for name in graphlets if name not in self._counts]:
                first = self._window.next_block
                prefix = f"counts/{first}.{len(self._counts)}/"
                self._counts[name] = self._open_counts(CountsState(prefix, first))
            for name, found in graphlets.items():
                self._counts[name].add_graphlets(found, self._compute_max_rows())
            self._window.add_block(block)
            self._state.sessions += len(block.ends)
            times = clock.advance(block.ends, visitors, self.window_ms)
            self._expire_sessions()
            # Until a second visitor is seen, use the first visitor's own timestamps.
            times = np.where(
                times > NEVER, times, np.minimum(block.ends, times[times > NEVER].min(initial=-NEVER))
            )
        return MinedBatch(block, graphlets, times, visitors, clock, self.window_ms)

    def _extract_graphlets(self, column: AttributeColumn, offsets: np.ndarray) -> Graphlets:
        """Find graphlets, and clear oversized sessions in `column` so that expiry subtracts nothing for them."""
        graphlets = find_graphlets(*column, offsets)
        oversized = np.diff(graphlets.offsets) > self.settings.max_session_graphlets
        if not oversized.any():
            return graphlets
        self._state.oversized_sessions += int(oversized.sum())
        column.codes[oversized.repeat(np.diff(offsets))] = -1
        return find_graphlets(*column, offsets)

    def _expire_sessions(self) -> None:
        state = self._state
        if self.window_ms is not None:
            state.horizon = max(state.horizon, state.clock.subtract_active_time(self.window_ms))
        for expired in self._window.expire_sessions(state.horizon):
            state.sessions -= expired.sessions
            for name, graphlets in expired.graphlets.items():
                if name in self._counts and expired.block >= self._counts[name].state.first_block:
                    self._counts[name].remove_graphlets(graphlets, self._compute_max_rows())

    def _compute_max_rows(self) -> int | None:
        """Return each attribute's row budget, rounded down to a power of two because tables grow by doubling."""
        rows = (self.settings.memory_mb << 20) // BYTES_PER_ROW // len(self._counts)
        return 1 << rows.bit_length() - 1 if self.store else None

    def _open_counts(self, state: CountsState) -> PatternCounts:
        return PatternCounts(self._blobs, state, self.min_support, self.settings.max_patterns)

    def _build_table(self, attribute: str, compact_only: bool) -> PatternTable:
        return self._counts[attribute].build_table(compact_only) if attribute in self._counts else NO_PATTERNS
