"""Event-time clock that no single visitor can advance, and that counts an idle gap as at most one day."""

import zlib
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

SECOND, MINUTE, HOUR, DAY = 1_000, 60_000, 3_600_000, 86_400_000
WEEK = 7 * DAY
NEVER = -(2**62)
_MAX_IDLE_GAPS = 1_000


class TrafficClock(Struct):
    now: int = NEVER
    # The latest timestamp reached by two consecutive sessions of different visitors.
    confirmed: int = NEVER
    last_end: int = NEVER
    last_visitor: int = 0
    # The interval of each idle gap after its first day, oldest first.
    skipped: list[tuple[int, int]] = []

    def advance(self, ends: np.ndarray, visitors: np.ndarray, window_ms: int | None) -> np.ndarray:
        """Advance over `ends` and return the clock at each session: NEVER until a second visitor is seen."""
        # A single session may lead `confirmed` by `tolerance_ms`, so that steady traffic is tracked exactly.
        tolerance_ms = min(max(window_ms // 16, SECOND), HOUR) if window_ms else HOUR
        differ = (visitors == 0) | (visitors != np.append(self.last_visitor, visitors[:-1]))
        pairs = np.stack([ends, np.append(self.last_end, ends[:-1])])
        confirmed = np.maximum.accumulate(
            np.maximum(np.where(differ, pairs.min(axis=0), NEVER), self.confirmed)
        )
        plausible = np.where(pairs <= confirmed + tolerance_ms, pairs, NEVER).max(axis=0)
        times = np.maximum.accumulate(np.maximum(plausible, self.now))
        before = np.append(self.now, times[:-1])
        for index in np.flatnonzero((times - before > DAY) & (before > NEVER)).tolist():
            self.skipped = [*self.skipped[-_MAX_IDLE_GAPS:], (int(before[index]) + DAY, int(times[index]))]
        self.now, self.confirmed = int(times[-1]), int(confirmed[-1])
        self.last_end, self.last_visitor = int(ends[-1]), int(visitors[-1])
        return times

    def subtract_active_time(self, span_ms: int, now: int | None = None) -> int:
        """Return the timestamp `span_ms` before `now`, not counting the `skipped` intervals."""
        now = self.now if now is None else now
        timestamp = now - span_ms
        for start, stop in reversed(self.skipped):
            if stop <= timestamp:
                break
            timestamp -= stop - start if stop <= now else 0
        return timestamp


def hash_visitor_ids(visitor_ids: Sequence[str | None]) -> np.ndarray:
    """Return a 16-bit hash per visitor, or 0 if anonymous: enough to detect a repeat, too short to identify."""
    hashes = [zlib.crc32(visitor.encode()) % 0xFFFF + 1 if visitor else 0 for visitor in visitor_ids]
    return np.array(hashes, np.int32)
