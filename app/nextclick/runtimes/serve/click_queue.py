"""Queues journaled clicks until they are scored, so that scoring one group overlaps with syncing the next."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from nextclick_streams.events import Click, Recommendation

# Clicks or entries processed per acquisition of the worker's lock.
SLICE_SIZE = 128

# Takes click chunks and the start time of the first journal write. Returns each chunk's recommendations.
ChunkHandler = Callable[[list[list[Click]], float], list[list[Recommendation]]]


@dataclass(slots=True)
class PendingRequest:
    """One request's clicks. `end` is the cumulative click count up to and including this request."""

    end: int
    started: float
    recommendations: list[Recommendation] = field(default_factory=list)
    error: Exception | None = None


class ClickQueue:
    """FIFO queue of clicks. Any thread may process it, always in insertion order."""

    def __init__(self, lock: threading.RLock, handler: ChunkHandler) -> None:
        self._lock, self._handler = lock, handler
        self._chunks: deque[tuple[PendingRequest, list[Click]]] = deque()
        self._added_count = self._processed_count = 0

    def __len__(self) -> int:
        return self._added_count - self._processed_count

    def add_clicks(self, clicks: list[Click], started: float) -> PendingRequest:
        """Enqueue `clicks` as one request. Not thread-safe."""
        self._added_count += len(clicks)
        request = PendingRequest(self._added_count, started)
        self._chunks.extend(
            [(request, clicks[start : start + SLICE_SIZE]) for start in range(0, len(clicks), SLICE_SIZE)]
        )
        return request

    async def get_recommendations(self, request: PendingRequest) -> list[Recommendation]:
        # Process small requests on the event loop, which avoids a GIL handoff at every kernel call.
        if request.end - self._processed_count <= SLICE_SIZE:
            self._process_until(request.end)
        else:
            await asyncio.to_thread(self._process_until, request.end)
        if request.error:
            raise request.error
        return request.recommendations

    def process_all(self) -> None:
        self._process_until(self._added_count)

    def _process_until(self, end: int) -> None:
        while self._processed_count < end:
            with self._lock:
                self._process_slice()
            if self._processed_count < end:
                yield_to_readers()

    def _process_slice(self) -> None:
        taken, count = [], 0
        while self._chunks and count < SLICE_SIZE:
            taken.append(self._chunks.popleft())
            count += len(taken[-1][1])
        if not taken:
            return
        requests, chunks = zip(*taken, strict=True)
        try:
            for request, recommendations in zip(
                requests, self._handler(list(chunks), requests[0].started), strict=True
            ):
                request.recommendations += recommendations
        except Exception as error:  # reported to these requests, whichever thread raised it
            for request in requests:
                request.error = error
        self._processed_count += count


def yield_to_readers() -> None:
    """Sleep briefly. Locks are not fair, so waiting requests would otherwise starve."""
    time.sleep(1e-4)
