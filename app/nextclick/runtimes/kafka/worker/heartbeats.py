"""Tracks which workers run and how far each has applied the rules topic."""

import time

HEARTBEAT_KEY = "heartbeat"
INTERVAL_SECONDS = 1.0
# A worker without a heartbeat for this long counts as stopped.
TIMEOUT_SECONDS = 6.0


class WorkerHeartbeats:
    def __init__(self, worker_name: str) -> None:
        self._worker_name, self._started = worker_name, time.monotonic()
        self._received: dict[str, tuple[float, int]] = {}  # (receive time, rules offset) by worker name
        self._sent = (-INTERVAL_SECONDS, -1)

    def build_message(self, rules_offset: int) -> tuple[bytes, str] | None:
        """Return the value and the key of this worker's heartbeat, or None if none is due."""
        sent_time, sent_offset = self._sent
        if rules_offset == sent_offset and time.monotonic() - sent_time < INTERVAL_SECONDS:
            return None
        self._sent = time.monotonic(), rules_offset
        return b"%d" % rules_offset, f"{HEARTBEAT_KEY}/{self._worker_name}"

    def record_heartbeat(self, worker_name: str, value: bytes) -> None:
        now = time.monotonic()
        running = {name: each for name, each in self._received.items() if now - each[0] < TIMEOUT_SECONDS}
        self._received = running | {worker_name: (now, int(value))}

    def have_all_applied(self, rules_offset: int) -> bool:
        """Return whether all running workers have applied the records before `rules_offset`.

        Workers expire only when a heartbeat arrives, so a stalled topic cannot make the result true.
        """
        received = self._received
        return (
            time.monotonic() - self._started > 2 * INTERVAL_SECONDS
            and self._worker_name in received
            and all(offset >= rules_offset for _, offset in received.values())
        )
