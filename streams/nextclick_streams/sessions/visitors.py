"""Visitor state across sessions: history, purchases, and device-to-user links.

A *device* is an anonymous id, and a *user* is a logged-in id. A device is linked to its user until a second
user logs in on it. It is then shared, and its anonymous events are attributed to neither user.
"""

import sys
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Set

from msgspec import Struct

from nextclick_streams.events import EMPTY_HISTORY, VisitorHistory
from nextclick_streams.sessions.clock import DAY_MS
from nextclick_streams.sessions.owner_index import OwnerIndex
from nextclick_streams.sessions.session_table import SessionKey, SessionState

MAX_HISTORY = 1000  # events per visitor
MAX_PURCHASES = 200
MAX_LINKS = 50  # sessions and devices per visitor
MAX_DEVICES_PER_DAY = 9  # a user id with more devices is treated as a tracker's placeholder
MAX_VISITORS = 1_000_000
MAX_EVENTS = 20_000_000  # in all histories


class VisitorState(Struct, array_like=True, gc=False):
    last_active: int
    keys: tuple[SessionKey, ...] = ()
    session_ids: tuple[str, ...] = ()
    bought: tuple[str, ...] = ()
    history: VisitorHistory = EMPTY_HISTORY
    user_id: str | None = None  # of a device that is not shared
    shared: bool = False  # a device with several users, or a user with too many devices
    devices: tuple[str, ...] = ()  # of a user

    @property
    def linked_ids(self) -> list[str]:
        return [name for name in (self.user_id, *self.devices, *(key[1] for key in self.keys)) if name]


class VisitorRecord(Struct, gc=False):
    """A visitor's state, for transfer to another sessionizer."""

    id: str
    visitor: VisitorState


class VisitorTable:
    """Visitor states in LRU order, so that eviction and expiry only inspect the front."""

    def __init__(self, states: Iterable[tuple[str, VisitorState]] = ()) -> None:
        self.states = OrderedDict(sorted(states, key=lambda pair: pair[1].last_active))
        self.get_state = self.states.get
        # Visitors last active before this time are sorted at the front, so expiry rarely needs to sort.
        self._sorted_before = sys.maxsize
        self.event_count = sum(len(visitor.history.items) for visitor in self.states.values())
        self.owner_index = OwnerIndex(self.states, _get_linked_ids)
        # Ids changed or removed since the last save. None disables change tracking.
        self.changed: set[str] | None = None
        self.changed_users: set[str] | None = None

    def touch_visitor(self, visitor_id: str, now: int) -> VisitorState:
        if (visitor := self.get_state(visitor_id)) is None:
            visitor = self.states[visitor_id] = VisitorState(now)
        else:
            self.states.move_to_end(visitor_id)
            if now > visitor.last_active:
                visitor.last_active = now
        if visitor.last_active < self._sorted_before:
            self._sorted_before = visitor.last_active
        if self.changed is not None:
            self.changed.add(visitor_id)
        while len(self.states) > MAX_VISITORS or (self.event_count > MAX_EVENTS and len(self.states) > 1):
            self.remove_visitor(next(iter(self.states)))
        return visitor

    def remove_visitor(self, visitor_id: str) -> VisitorState | None:
        if visitor := self.states.pop(visitor_id, None):
            self.event_count -= len(visitor.history.items)
            if self.changed_users:
                self.changed_users.discard(visitor_id)
            if self.changed is not None:
                self.changed.add(visitor_id)
        return visitor

    def evict_expired(self, before: int) -> None:
        if self._sorted_before < before:
            for visitor_id in sorted(self.states, key=lambda name: self.states[name].last_active):
                self.states.move_to_end(visitor_id)
            self._sorted_before = sys.maxsize
        while self.states and self.states[oldest := next(iter(self.states))].last_active < before:
            self.remove_visitor(oldest)

    def record_login(self, device_id: str, user_id: str, now: int) -> bool:
        """Link `device_id` to `user_id`. Return False if `user_id` exceeds MAX_DEVICES_PER_DAY and becomes shared."""
        device, user = self.touch_visitor(device_id, now), self.touch_visitor(user_id, now)
        if device_id not in user.devices:
            user.devices = append_recent(user.devices, device_id, MAX_LINKS)
            self.owner_index.add_key(user_id)
            known = [known for known in map(self.get_state, user.devices) if known]
            if sum(now - entry.last_active < DAY_MS for entry in known) > MAX_DEVICES_PER_DAY:
                self.unlink_ids({user_id}, ())
                self.set_history(user, EMPTY_HISTORY)
                user.shared, user.bought, user.devices = True, (), ()
                return False
        if device.user_id not in (None, user_id):
            device.user_id, device.shared = None, True
        elif not device.shared:
            is_new_link, device.user_id = device.user_id is None, user_id
            if is_new_link:
                self.owner_index.add_key(device_id)
            self._merge_history(user, device)
            self.set_history(device, EMPTY_HISTORY)
            device.bought = ()
        return True

    def get_session_owner(self, session: SessionState) -> VisitorState | None:
        """Return the visitor whose history `session` reads and extends."""
        return self.get_state(session.user_id or session.visitor_id or "")

    def link_session(self, key: SessionKey, session: SessionState, user_id: str | None, now: int) -> None:
        """Link `session` to its visitor, and to `user_id` or the previously logged-in user."""
        visitor_id = session.visitor_id or ""
        session.logged_in |= user_id is not None
        user_id = user_id or session.user_id or self.touch_visitor(visitor_id, now).user_id
        if session.user_id not in (None, user_id):
            session.bought = ()  # the purchases belong to another user
        session.user_id = user_id
        for name in (visitor_id, user_id) if user_id and user_id != visitor_id else (visitor_id,):
            visitor = self.touch_visitor(name, now)
            visitor.session_ids = append_recent(visitor.session_ids, session.session_id, MAX_LINKS)
            if key != ("", name):
                visitor.keys = append_recent(visitor.keys, key, MAX_LINKS)
            if key[1] not in ("", name):
                self.owner_index.add_key(name)
        if session.bought and session.bought is not visitor.bought:
            visitor.bought = merge_recent(visitor.bought, session.bought, MAX_PURCHASES)
        session.bought = visitor.bought
        self._record_user_change(user_id)

    def add_purchase(self, session: SessionState, item_id: str) -> None:
        previous, session.bought = session.bought, append_recent(session.bought, item_id, MAX_PURCHASES)
        if visitor := self.get_session_owner(session):
            self.touch_visitor(session.user_id or session.visitor_id or "", visitor.last_active)
            is_shared_tuple = visitor.bought is previous
            visitor.bought = (
                session.bought if is_shared_tuple else append_recent(visitor.bought, item_id, MAX_PURCHASES)
            )

    def append_session(self, session: SessionState, items: list[str], types: bytes) -> None:
        for name in filter(None, (session.visitor_id, session.user_id)):
            visitor = self.touch_visitor(name, session.last_active)
        self._record_user_change(session.user_id)
        history, start = visitor.history, session.start
        # Intern the ids; otherwise every event would store its own copy.
        ids, times = tuple(map(sys.intern, items)), (start,) * len(items)
        if not history.times or history.times[-1] < start:
            self.set_history(
                visitor, VisitorHistory(history.items + ids, history.types + types, history.times + times)
            )
        else:  # out of order, or already loaded by a warm start
            self._merge_history(visitor, VisitorState(0, history=VisitorHistory(ids, types, times)))

    def merge_record(self, record: VisitorRecord) -> None:
        """Merge `record` from another sessionizer. Idempotent."""
        other = record.visitor
        visitor = self.touch_visitor(record.id, other.last_active)
        self._merge_history(visitor, other)
        visitor.session_ids = merge_recent(other.session_ids, visitor.session_ids, MAX_LINKS)
        visitor.devices = merge_recent(other.devices, visitor.devices, MAX_LINKS)
        visitor.shared |= other.shared
        visitor.user_id = None if visitor.shared else visitor.user_id or other.user_id
        if other.linked_ids:
            self.owner_index.add_key(record.id)

    def resolve_user_id(self, visitor_id: str) -> str:
        """Return the id under which the history of `visitor_id` is stored."""
        visitor = self.get_state(visitor_id)
        return (visitor and visitor.user_id) or visitor_id

    def resolve_device_id(self, visitor_id: str | None) -> str | None:
        """Return a user's latest device id, or `visitor_id` itself for a device."""
        visitor = self.get_state(visitor_id or "")
        return visitor.devices[-1] if visitor and visitor.devices else visitor_id

    def get_linked_ids(self, visitor_id: str) -> list[str]:
        """Return `visitor_id`, its user id, and the ids of that user's unshared devices."""
        user = self.get_state(user_id := self.resolve_user_id(visitor_id))
        device_ids = [name for name in (user.devices if user else ()) if not self.is_shared(name)]
        return list(dict.fromkeys([visitor_id, user_id, *device_ids]))

    def is_shared(self, visitor_id: str) -> bool:
        return visitor_id in self.states and self.states[visitor_id].shared

    def find_referencing_ids(self, ids: Set[str]) -> list[str]:
        """Return the other visitors whose records may contain one of `ids` or their session ids."""
        devices = {name for entry in map(self.get_state, ids) if entry for name in entry.devices}
        return sorted({*self.owner_index.find_keys(ids), *filter(self.get_state, devices)} - ids)

    def unlink_ids(self, ids: Set[str], session_ids: Collection[str]) -> None:
        """Remove `ids` and `session_ids` from other visitors' records."""
        for name in self.find_referencing_ids(ids):
            visitor = self.touch_visitor(name, self.states[name].last_active)
            visitor.user_id = None if visitor.user_id in ids else visitor.user_id
            visitor.devices = tuple(device for device in visitor.devices if device not in ids)
            visitor.session_ids = tuple(entry for entry in visitor.session_ids if entry not in session_ids)
            visitor.keys = tuple(
                key for key in visitor.keys if key[1] not in ids and key[0] not in session_ids
            )

    def set_history(self, visitor: VisitorState, history: VisitorHistory) -> None:
        if len(history.items) > MAX_HISTORY:
            cut = slice(-MAX_HISTORY, None)
            history = VisitorHistory(history.items[cut], history.types[cut], history.times[cut])
        self.event_count += len(history.items) - len(visitor.history.items)
        visitor.history = history

    def _record_user_change(self, user_id: str | None) -> None:
        if user_id and self.changed_users is not None:
            self.changed_users.add(user_id)

    def _merge_history(self, visitor: VisitorState, other: VisitorState) -> None:
        existing = _list_events(visitor.history)
        unmatched, missing = Counter(existing), []
        for event in _list_events(other.history):
            unmatched[event] -= 1
            if unmatched[event] < 0:
                missing.append(event)
        if missing:
            self.set_history(visitor, _build_sorted_history([*existing, *missing]))
        visitor.bought = merge_recent(other.bought, visitor.bought, MAX_PURCHASES)


def merge_recent[T](earlier: Iterable[T], later: Iterable[T], limit: int) -> tuple[T, ...]:
    """Return the last `limit` distinct values of `earlier` followed by `later`."""
    return tuple(dict.fromkeys((*earlier, *later)))[-limit:]


def append_recent[T](values: tuple[T, ...], value: T, limit: int) -> tuple[T, ...]:
    """Equal to `merge_recent(values, [value], limit)` for distinct `values`, but hashes none of them."""
    return values if value in values else values[1 - limit :] + (value,)  # noqa: RUF005


def split_history(history: VisitorHistory, time: int) -> tuple[VisitorHistory, VisitorHistory]:
    """Return the sessions of `history` that started at or before `time`, and those that started after it."""
    if history.times[-1:] <= (time,):
        return history, EMPTY_HISTORY
    events = _list_events(history)
    return (
        _build_sorted_history([event for event in events if event[2] <= time]),
        _build_sorted_history([event for event in events if event[2] > time]),
    )


def _get_linked_ids(_: str, visitor: VisitorState) -> Collection[str]:
    return visitor.linked_ids if visitor.user_id or visitor.devices or visitor.keys else ()


def _list_events(history: VisitorHistory) -> list[tuple[str, int, int]]:
    return list(zip(history.items, history.types, history.times, strict=True))


def _build_sorted_history(events: list[tuple[str, int, int]]) -> VisitorHistory:
    if not events:
        return EMPTY_HISTORY
    items, types, times = zip(*sorted(events, key=lambda event: event[2]), strict=True)
    return VisitorHistory(items, bytes(types), times)
