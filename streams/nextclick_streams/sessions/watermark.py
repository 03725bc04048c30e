"""Computes stream time and the watermark across several live partitions."""

from collections import deque
from collections.abc import Sequence

from nextclick_streams.sessions.clock import MIN_TIMESTAMP, StreamClock

# A producer's partitions reach a consumer with some skew, which in a fast replay is hours of event time.
REORDER_SECONDS = 3.0
_INFINITE_GAP_MS = 2**63


class Watermark:
    """The event time that all partitions have passed. Each `now` parameter is in monotonic seconds."""

    def __init__(
        self, gap_ms: int, latest_time: int, now: float, reorder_seconds: float = REORDER_SECONDS
    ) -> None:
        self.is_idle = False  # True after `gap_ms` without input
        self._reorder_seconds, self._gap_ms = reorder_seconds, gap_ms
        self._clock = StreamClock(latest_time, last_time=latest_time)
        self._idle_since = now
        # (receive time, minimum stream time, maximum stream time) of each recent batch.
        self._recent_batches = deque([(now, MIN_TIMESTAMP, latest_time)])

    def observe_click(self, visitor: str, time: int, partition_time: int) -> int:
        """Return the stream time at a merged click, whose `partition_time` may lag or be stale on a quiet
        partition.
        """
        if (now := self._clock.observe_click(visitor, time, _INFINITE_GAP_MS)) < partition_time:
            now = self._clock.time = partition_time
        return now if now < time else time

    def update_watermark(self, times: Sequence[int], caught_up: bool, now: float) -> int | None:
        """Return the watermark, or None if it is unknown. `times` are the stream times of the clicks just read."""
        if times or not caught_up:
            self._idle_since = now
        # Only idle time above `gap_ms` counts, so the result is independent of replay speed.
        idle_ms = int((now - self._idle_since) * 1000)
        self.is_idle = idle_ms > self._gap_ms
        recent, window_start = self._recent_batches, now - self._reorder_seconds
        if times:
            # Another partition may still deliver clicks from just after the previous batch.
            recent.append((now, min(*times, max(high for _, _, high in recent)), max(times)))
            while recent[0][0] < window_start:
                recent.popleft()
        elif not caught_up:
            return None
        latest_time = max(high for _, _, high in recent)
        watermark = min(
            (low for received_at, low, _ in recent if received_at >= window_start), default=latest_time
        )
        if self.is_idle and latest_time != MIN_TIMESTAMP:
            return latest_time + idle_ms
        return None if watermark == MIN_TIMESTAMP else watermark
