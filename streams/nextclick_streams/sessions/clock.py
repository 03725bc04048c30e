"""Stream time: an event-time clock that no single visitor can advance."""

import logging
from zlib import crc32

from msgspec import Struct

log = logging.getLogger("nextclick.clock")

DAY_MS = 86_400_000
MIN_TIMESTAMP = -(2**62)
# Number of consecutive late visitors after which the clock is reset.
LATE_VISITOR_THRESHOLD = 10
# A timestamp is misdated if it leads stream time by over a day, and by over this many typical steps.
MAX_LEAD_STEPS = 10


class StreamClock(Struct, array_like=True, gc=False):
    """Tracks stream time: the running maximum of the lower timestamp of two consecutive visitors."""

    time: int = MIN_TIMESTAMP
    last_visitor_hash: int = -1  # CRC32, so that no id is stored
    last_time: int = MIN_TIMESTAMP
    previous_visitor_time: int = MIN_TIMESTAMP  # timestamp of the visitor before `last_visitor`
    late_visitor_count: int = 0
    reset_count: int = 0
    # A decaying maximum of the recent advances of `time`. -1 while unknown.
    typical_step: int = -1

    def observe_click(self, visitor: str, timestamp: int, gap_ms: int) -> int:
        """Update the clock with a click at `timestamp`, and return the stream time."""
        if (visitor_hash := crc32(visitor.encode())) != self.last_visitor_hash:
            self.last_visitor_hash, self.previous_visitor_time = visitor_hash, self.last_time
            self.late_visitor_count = self.late_visitor_count + 1 if self.time - timestamp > gap_ms else 0
            if self.typical_step < 0 and MIN_TIMESTAMP < self.previous_visitor_time <= self.time:
                self.typical_step = 0  # a third visitor, and time has not advanced
            if self.late_visitor_count >= LATE_VISITOR_THRESHOLD:
                self._reset_time(max(timestamp, self.previous_visitor_time))
        self.last_time = timestamp
        if timestamp > self.time < self.previous_visitor_time:
            self.advance_time(min(timestamp, self.previous_visitor_time))
        return self.time

    def advance_time(self, time: int) -> None:
        if self.time > MIN_TIMESTAMP:
            step, decayed_step = time - self.time, self.typical_step * 7 // 8
            self.typical_step = step if step > decayed_step else decayed_step
        self.time = time

    def clamp_time(self, timestamp: int, now: int) -> int:
        """Return `timestamp`, or `now` if it is misdated. In a quiet shop, stream time lags by days."""
        if timestamp - now <= DAY_MS or now == MIN_TIMESTAMP or self.typical_step < 0:
            return timestamp
        return now if timestamp - now > MAX_LEAD_STEPS * self.typical_step else timestamp

    def get_latest_time(self) -> int:
        """Return the maximum of the stream time and the last click's timestamp."""
        return self.time if self.time > self.last_time else self.last_time

    def _reset_time(self, time: int) -> None:
        self.reset_count += 1
        if self.reset_count.bit_count() == 1:  # log at powers of two, in case old and new clicks alternate
            log.warning(
                "Clicks now arrive dated %.1f hours before earlier ones, so the clock was set back. If an "
                "export's local times were taken for UTC, set input.time_zone when you read it.",
                (self.time - time) / 3_600_000,
            )
        self.time, self.late_visitor_count = time, 0
