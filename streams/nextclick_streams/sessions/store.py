"""Serializes sessionizer state: as a full snapshot, or as a header plus one record per session, visitor and order."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from nextclick_streams.formats import decode_versioned
from nextclick_streams.mapping.zero_visitor import ZeroVisitorDetector
from nextclick_streams.sessions.clock import MIN_TIMESTAMP, StreamClock
from nextclick_streams.sessions.event_ids import EventDeduplicator, compute_digest
from nextclick_streams.sessions.orders import OrderState, OrderTable
from nextclick_streams.sessions.session_table import SessionKey, SessionState, SessionTable
from nextclick_streams.sessions.visitors import VisitorState, VisitorTable

FORMAT = 3
COUNTERS = (
    "clicks",
    "sessions",
    "duplicates",
    "late",
    "misdated",
    "clock_resets",
    "closed_early",
    "shared_visitor",
    "repeated_order_lines",
    "cart_removals",
    "refunds",
)


class SessionizerSnapshot(Struct):
    format: int
    clock: int | StreamClock  # an int timestamp in format 1
    next_sweep: int
    counters: dict[str, int]
    events: dict[str, int]
    open: list[tuple[SessionKey, SessionState]] = []
    paused: list[tuple[SessionKey, SessionState]] = []
    visitors: dict[str, VisitorState] = {}
    serial: int = 0
    sweep_from: int = 0
    zero: ZeroVisitorDetector = msgspec.field(default_factory=ZeroVisitorDetector)
    orders: list[tuple[str, OrderState]] = []


class StateRecord(NamedTuple):
    """A serialized session, visitor or order. A `body` of None is a tombstone."""

    key: str
    owner: str = ""  # the visitor id whose deletion removes this record
    body: bytes | None = None


# First record of a full snapshot: it deletes all earlier records.
RESET_RECORD = StateRecord("")


class _StateRecordBody(Struct, omit_defaults=True):
    open: tuple[SessionKey, SessionState] | None = None
    paused: tuple[SessionKey, SessionState] | None = None
    visitor: tuple[str, VisitorState] | None = None
    order: tuple[str, OrderState] | None = None


class SessionStore:
    """Sessionizer state and its serialization."""

    def __init__(self) -> None:
        self._apply_snapshot(SessionizerSnapshot(FORMAT, StreamClock(), MIN_TIMESTAMP, {}, {}))

    def dump_state(self) -> bytes:
        state = self._build_header()
        state.open, state.paused = list(self._sessions.open.items()), sorted(self._sessions.paused.items())
        state.visitors = {name: self._visitors.states[name] for name in sorted(self._visitors.states)}
        state.orders = sorted(self._orders.states.items())
        return msgspec.json.encode(state)

    def load_state(self, data: bytes, records: Iterable[bytes] | None = None) -> None:
        """Load `data` from `dump_state`, or a header and all `records` from `drain_changes`."""
        self._apply_snapshot(state := _decode_snapshot(data, records or ()))
        if records is not None and state.format >= 2:
            self._mark_saved()

    def drain_changes(self, full_snapshot: bool = False) -> tuple[bytes, list[StateRecord]]:
        """Return a header without ids, and the records changed since the last call, or all if `full_snapshot`."""
        records = _build_changed_records(self._sessions, self._visitors, self._orders, full_snapshot)
        if not full_snapshot:
            self._mark_saved()
        return msgspec.json.encode(self._build_header()), records

    def _mark_saved(self) -> None:
        self._sessions.changed, self._visitors.changed = set(self._sessions.open), set()
        self._orders.changed = set()
        for table in (self._sessions, self._visitors, self._orders):
            table.owner_index.enable_index()

    def _build_header(self) -> SessionizerSnapshot:
        # dict(items()) preserves LRU order, which encoding the OrderedDict directly would lose.
        events = dict(self._event_ids.times.items())
        return SessionizerSnapshot(
            FORMAT,
            self._clock,
            self._next_sweep,
            self.counters,
            events,
            serial=self._sequence_number,
            zero=self._zero_visitor,
            sweep_from=self._min_sweep_sequence,
        )

    def _apply_snapshot(self, state: SessionizerSnapshot) -> None:
        self.counters = dict.fromkeys(COUNTERS, 0) | state.counters
        self._clock = (
            state.clock if isinstance(state.clock, StreamClock) else StreamClock(state.clock, -1, state.clock)
        )
        self._sessions = SessionTable(state.open, state.paused)
        self._orders = OrderTable(state.orders)
        self._visitors, self._event_ids = (
            VisitorTable(state.visitors.items()),
            EventDeduplicator(state.events),
        )
        self._out_of_order = True  # if True, a sweep first sorts paused sessions and event ids
        self._next_sweep, self._sequence_number = state.next_sweep, state.serial
        self._zero_visitor, self._min_sweep_sequence = state.zero, state.sweep_from


def _build_changed_records(
    sessions: SessionTable, visitors: VisitorTable, orders: OrderTable, full_snapshot: bool
) -> list[StateRecord]:
    """Return the changed records, or all if `full_snapshot` or tracking is off. Open sessions are always included."""
    keys, visitor_ids, order_ids = sessions.changed, visitors.changed, orders.changed
    records = []
    if full_snapshot or keys is None or visitor_ids is None or order_ids is None:
        records, keys, visitor_ids = [RESET_RECORD], set(sessions.paused), set(visitors.states)
        order_ids = set(orders.states)
    records += (_build_order_record(order_id, orders.states.get(order_id)) for order_id in order_ids)
    records += (_build_visitor_record(name, visitors.get_state(name)) for name in visitor_ids)
    for key in keys.union(sessions.open):
        records.append(
            _build_session_record(key, sessions.find_session(key, MIN_TIMESTAMP), key in sessions.open)
        )
    return records


def _build_session_record(key: SessionKey, session: SessionState | None, is_open: bool) -> StateRecord:
    name = msgspec.json.encode(key).decode()
    if session is None:
        return StateRecord(name)
    body = _StateRecordBody(open=(key, session)) if is_open else _StateRecordBody(paused=(key, session))
    return StateRecord(
        name, session.user_id or session.visitor_id or session.session_id, msgspec.json.encode(body)
    )


def _build_visitor_record(visitor_id: str, visitor: VisitorState | None) -> StateRecord:
    body = msgspec.json.encode(_StateRecordBody(visitor=(visitor_id, visitor))) if visitor else None
    return StateRecord(msgspec.json.encode(visitor_id).decode(), visitor_id, body)


def _build_order_record(order_id: str, order: OrderState | None) -> StateRecord:
    # Order ids can contain a visitor id, which a tombstone's key must not store.
    key = f"order {compute_digest(order_id)}"
    if order is None:
        return StateRecord(key)
    body = msgspec.json.encode(_StateRecordBody(order=(order_id, order)))
    return StateRecord(key, order.user_id or order.visitor_id, body)


def _decode_snapshot(data: bytes, records: Iterable[bytes]) -> SessionizerSnapshot:
    state = decode_versioned(data, SessionizerSnapshot, FORMAT, "The stored sessions")
    for body in map(msgspec.json.Decoder(_StateRecordBody).decode, records):
        state.open += [body.open] if body.open else []
        state.paused += [body.paused] if body.paused else []
        state.orders += [body.order] if body.order else []
        state.visitors.update([body.visitor] if body.visitor else [])
    if state.format < 2:
        for _, session in [*state.paused, *state.open]:
            count = len(session.items)
            state.serial += 1
            session.types, session.times, session.sequence_number = (
                bytes(count),
                (session.end,) * count,
                state.serial,
            )
    return state
