"""Deduplicates events by `event_id`."""

from collections import OrderedDict
from hashlib import blake2b

MAX_EVENT_IDS = 500_000


def compute_digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=10).hexdigest()


class EventDeduplicator:
    """Stores digests of event ids, because the ids often contain the visitor id."""

    def __init__(self, times: dict[str, int]) -> None:
        self.times = OrderedDict(times)

    def add_if_new(self, event_id: str, now: int, since: int) -> bool:
        """Record `event_id` at `now` and return True, unless it was already recorded at or after `since`."""
        key = compute_digest(event_id)
        if key in self.times and self.times[key] >= since:
            return False
        self.times[key] = now
        self.times.move_to_end(key)
        if len(self.times) > MAX_EVENT_IDS:
            self.times.popitem(last=False)
        return True

    def evict_expired(self, before: int, reorder: bool) -> None:
        if reorder:
            self.times = OrderedDict(sorted(self.times.items(), key=lambda pair: pair[1]))
        while self.times and next(iter(self.times.values())) < before:
            self.times.popitem(last=False)
