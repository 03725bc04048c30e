"""Event-time periods, which widen to calendar days as the stream grows and then slide.

An idle gap occupies no periods after its first day.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from nextclick_miner.clock import DAY, HOUR, MINUTE
from nextclick_miner.graphlets.shapes import PatternTable

PERIODS = 120
# Days are added and dropped in blocks, because either copies all counts. At least 416 are kept.
MAX_DAYS, _DAY_BLOCK = 448, 32
# Each width divides the next, so that periods merge without splitting.
_WIDTHS = [MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY]


class PatternHistory(NamedTuple):
    edges: np.ndarray  # int64[B + 1], epoch ms; an idle gap is one long period without sessions
    sessions: np.ndarray  # int64[B]
    patterns: PatternTable
    counts: np.ndarray  # int32[P, B]: sessions with the pattern


class FractionHistory(NamedTuple):
    """Counts by period. `totals` are views for values, and sessions for steps."""

    edges: np.ndarray
    sessions: np.ndarray
    totals: np.ndarray  # int64[B]
    keys: list[str] | list[tuple[str, str]]
    counts: np.ndarray  # int32[N, B]


class Periods(Struct):
    """All arrays of counts by period have `capacity` columns."""

    starts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    width: int = _WIDTHS[0]
    sessions: np.ndarray = field(default_factory=lambda: np.zeros(PERIODS, np.int64))
    latest: int = 0
    ends: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __post_init__(self) -> None:
        if len(self.ends) != len(self.starts):
            # Formats 1 and 2 have no `ends`, and can have periods of several days, which stay as they are.
            self.ends, self.width = self.starts + self.width, min(self.width, DAY)

    @property
    def capacity(self) -> int:
        return len(self.sessions)

    def add_sessions(self, times: np.ndarray, keep_ms: int | None) -> np.ndarray | None:
        """Count sessions at ascending `times`. If periods were merged or shifted, return their new indices."""
        moves = None
        if not len(self.starts) or times[-1] >= self.ends[-1]:
            earlier, width = self.starts, self.width
            self._extend_periods(times, keep_ms)
            capacity = self.capacity
            if len(self.starts) > capacity:
                capacity = -(-len(self.starts) // _DAY_BLOCK) * _DAY_BLOCK
            if capacity > self.capacity or (
                len(earlier) and (self.width, self.starts[0]) != (width, earlier[0])
            ):
                moves = self.find_periods(earlier)
                self.sessions = remap_counts(self.sessions, moves, capacity)
        periods = self.find_periods(times)
        self.sessions += np.bincount(periods[periods >= 0], minlength=self.capacity)
        self.latest = int(times[-1])
        return moves

    def find_periods(self, times: np.ndarray) -> np.ndarray:
        """Return the period index of each of `times`, or -1 before the first period."""
        return np.searchsorted(self.starts, times, side="right") - 1

    def get_edges(self) -> np.ndarray:
        return np.union1d(self.starts, self.ends) if len(self.starts) else np.zeros(1, np.int64)

    def expand_counts(self, counts: np.ndarray) -> np.ndarray:
        """Convert `counts` [..., capacity] to counts for the intervals of `get_edges`, including idle gaps."""
        edges = self.get_edges()
        result = np.zeros((*counts.shape[:-1], len(edges) - 1), counts.dtype)
        result[..., np.searchsorted(edges, self.starts)] = counts[..., : len(self.starts)]
        return result

    def _extend_periods(self, times: np.ndarray, keep_ms: int | None) -> None:
        times = np.append(self.latest if len(self.starts) else times[0], times)
        idle_gaps = np.flatnonzero(np.diff(times) > DAY)
        spans = list(zip(times[[0, *idle_gaps + 1]], [*times[idle_gaps] + DAY, times[-1]], strict=True))
        for width in _WIDTHS[_WIDTHS.index(self.width) :]:
            new = (np.arange(first // width, last // width + 1) for first, last in spans)
            starts = np.unique(np.concatenate([self.starts // width, *new])) * width
            if len(starts) <= PERIODS or (keep_ms and PERIODS * width >= keep_ms):
                break
        ends = starts + width
        if width == self.width and len(self.starts):
            is_new = starts >= self.ends[-1]
            starts, ends = np.append(self.starts, starts[is_new]), np.append(self.ends, ends[is_new])
        kept = PERIODS if width < DAY else MAX_DAYS - _DAY_BLOCK * (len(starts) > MAX_DAYS)
        self.starts, self.ends, self.width = starts[-kept:], ends[-kept:], width


def remap_counts(counts: np.ndarray, moves: np.ndarray, capacity: int) -> np.ndarray:
    """Sum each period p of `counts` [..., periods] into period `moves[p]`, or drop it if that is negative."""
    result = np.zeros((*counts.shape[:-1], capacity), counts.dtype)
    destinations, firsts = np.unique(moves, return_index=True)
    merged = counts[..., : len(moves)]
    if len(destinations) < len(moves):
        merged = np.add.reduceat(merged, firsts, axis=-1)
    result[..., destinations[destinations >= 0]] = merged[..., destinations >= 0]
    return result
