"""The sessionizer's sessions: open ones ordered by idle deadline, and paused ones in LRU order."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Set
from itertools import islice

from msgspec import Struct

from nextclick_streams.events import CLICK_TYPES, Click
from nextclick_streams.sessions.clock import LATE_VISITOR_THRESHOLD, MIN_TIMESTAMP
from nextclick_streams.sessions.owner_index import OwnerIndex, sort_in_place

MAX_SESSION_ITEMS = 200  # per session
MAX_PAUSED_SESSIONS = 100_000
_TYPE_BYTES: dict[str, bytes] = {name: bytes([number]) for number, name in enumerate(CLICK_TYPES)}

# (session id, visitor id). "" means absent; the visitor id is set only to disambiguate.
SessionKey = tuple[str, str]


class SessionState(Struct, array_like=True, gc=False):
    session_id: str
    visitor_id: str | None
    token: str
    start: int
    end: int
    last_active: int  # stream time at the last click
    position: int = 0
    emitted_position: int = 0
    items: tuple[str, ...] = ()
    bought: tuple[str, ...] = ()
    types: bytes = b""
    times: tuple[int, ...] = ()
    sequence_number: int = 0  # increases with each opened session
    user_id: str | None = None
    logged_in: bool = False  # whether one of its clicks had this `user_id`
    removed: tuple[str, ...] = ()  # as in `Context`

    def append_click(self, click: Click) -> None:
        self.position += 1
        if len(self.items) >= MAX_SESSION_ITEMS:
            kept = slice(1 - MAX_SESSION_ITEMS, None)
            self.items, self.times, self.types = self.items[kept], self.times[kept], self.types[kept]
        self.items += (click.item_id,)
        self.times += (click.timestamp,)
        self.types += _TYPE_BYTES[click.type]
        if self.removed and click.type != "view":
            self.removed = tuple(item_id for item_id in self.removed if item_id != click.item_id)

    def has_different_user(self, click: Click) -> bool:
        return self.logged_in and click.user_id not in (None, self.user_id)


def _get_session_ids(key: SessionKey, session: SessionState) -> tuple[str, str | None, str]:
    return session.visitor_id or session.session_id, session.user_id, key[1]


class SessionTable:
    def __init__(
        self,
        open_: Iterable[tuple[SessionKey, SessionState]],
        paused: Iterable[tuple[SessionKey, SessionState]],
    ) -> None:
        self.open = dict(sorted(open_, key=lambda pair: pair[1].sequence_number))
        self.paused = OrderedDict(sorted(paused, key=lambda pair: pair[1].last_active))
        self.owner_index = OwnerIndex(self.paused, _get_session_ids)
        # Keys paused or removed since the last save. None disables change tracking.
        self.changed: set[SessionKey] | None = None
        self._rebuild_expiry_heap()

    def find_session(self, key: SessionKey, since: int) -> SessionState | None:
        """Return the session for `key`, ignoring a paused one last active before `since`, even if not yet evicted."""
        paused = self.paused.get(key)
        return self.open.get(key) or (paused if paused and paused.last_active >= since else None)

    def resolve_key(self, click: Click, since: int) -> SessionKey:
        session_id, visitor_id = click.session_id, click.visitor_id
        if session_id is None:
            return "", visitor_id or ""
        key = session_id, ""
        if visitor_id is None:
            return key
        # Some trackers number sessions per visitor, so one session id can belong to several visitors.
        visitor_key = session_id, visitor_id
        if (visitor_key in self.open or visitor_key in self.paused) and self.find_session(visitor_key, since):
            return visitor_key
        existing = self.open.get(key) or self.find_session(key, since)
        if (
            existing is None
            or existing.visitor_id is None
            or visitor_id in (existing.visitor_id, existing.user_id)
        ):
            return key
        return visitor_key

    def add_session(self, key: SessionKey, session: SessionState) -> None:
        self.paused.pop(key, None)
        self.open[key] = session
        if len(self.expiry_heap) > 2 * len(self.open) + 100:
            self._rebuild_expiry_heap()
        else:
            heapq.heappush(self.expiry_heap, (session.last_active, session.sequence_number, key))

    def pause_session(self, key: SessionKey, session: SessionState) -> None:
        session.emitted_position = session.position
        self.paused[key] = session
        self.owner_index.add_key(key)
        self._record_changes([key])
        if len(self.paused) > MAX_PAUSED_SESSIONS:
            self._record_changes([self.paused.popitem(last=False)[0]])

    def remove_from_cart(self, key: SessionKey, item_id: str, since: int) -> None:
        session = self.find_session(key, since)
        if session and item_id in session.items and item_id not in session.removed:
            session.removed = (*session.removed[1 - MAX_SESSION_ITEMS :], item_id)
            self._record_changes([key])

    def iter_idle_keys(self, now: int, gap_ms: int) -> Iterator[SessionKey]:
        """Yield the keys of open sessions idle for over `gap_ms`, longest idle first. The caller must close each."""
        heap = self.expiry_heap
        while heap and heap[0][0] < now - gap_ms:
            heap_time, sequence_number, key = heapq.heappop(heap)
            if (session := self.open.get(key)) is None or session.sequence_number != sequence_number:
                continue
            # A visitor's event time leads stream time slightly, since stream time needs a second visitor.
            event_time = min(session.end, now) if session.end - now <= gap_ms else MIN_TIMESTAMP
            if (last_active := max(session.last_active, event_time)) > heap_time:
                heapq.heappush(heap, (last_active, sequence_number, key))
            else:
                yield key

    def rewind_sessions(self, now: int, gap_ms: int) -> None:
        """Set `last_active` to `now` for the sessions that caused a clock reset. Other sessions keep theirs."""
        for key, session in islice(reversed(self.open.items()), 4 * LATE_VISITOR_THRESHOLD):
            if session.last_active > now >= session.end - gap_ms:
                session.last_active = now
                heapq.heappush(self.expiry_heap, (now, session.sequence_number, key))

    def evict_expired(self, before: int, reorder: bool) -> None:
        if reorder:
            sort_in_place(self.paused, lambda session: session.last_active)
        while self.paused and next(iter(self.paused.values())).last_active < before:
            self._record_changes([self.paused.popitem(last=False)[0]])

    def find_visitor_sessions(self, ids: Set[str]) -> dict[SessionKey, SessionState]:
        """Return the open and paused sessions of the visitors in `ids`."""
        open_sessions = {
            key: session
            for key, session in self.open.items()
            if not ids.isdisjoint(_get_session_ids(key, session))
        }
        return open_sessions | {key: self.paused[key] for key in self.owner_index.find_keys(ids)}

    def delete_visitors(self, ids: Set[str]) -> list[str]:
        """Delete the sessions of the visitors in `ids`, and return their session ids."""
        sessions = self.find_visitor_sessions(ids)
        for key in sessions:
            self.open.pop(key, None)
            self.paused.pop(key, None)
        self._record_changes(sessions)
        return [session.session_id for session in sessions.values()]

    def unlink_user(self, user_id: str) -> None:
        for key, session in (*self.open.items(), *self.paused.items()):
            if session.user_id == user_id:
                session.user_id, session.logged_in, session.bought = None, False, ()
                self._record_changes([key])

    def _rebuild_expiry_heap(self) -> None:
        # Lazy heap: an entry older than its session's last click is reinserted when it is popped.
        self.expiry_heap = sorted(
            (session.last_active, session.sequence_number, key) for key, session in self.open.items()
        )

    def _record_changes(self, keys: Iterable[SessionKey]) -> None:
        if self.changed is not None:
            self.changed.update(keys)
