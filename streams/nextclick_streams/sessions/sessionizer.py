"""Converts clicks to session prefixes for serving, and to closed sessions for training.

Only event time is used, so the output is independent of batch boundaries.
"""

from collections.abc import Sequence

import msgspec

from nextclick_streams.events import (
    EMPTY_HISTORY,
    Click,
    Refund,
    Session,
    SessionBatch,
    SessionPrefix,
    compute_source_hash,
)
from nextclick_streams.sessions.clock import DAY_MS, MIN_TIMESTAMP
from nextclick_streams.sessions.event_ids import compute_digest
from nextclick_streams.sessions.session_table import MAX_SESSION_ITEMS as MAX_SESSION_ITEMS
from nextclick_streams.sessions.session_table import SessionKey, SessionState
from nextclick_streams.sessions.visitor_store import VisitorStore
from nextclick_streams.sessions.visitors import split_history

MAX_OPEN_SESSIONS = 1_000_000
# After a clock jump above MAX_CLOCK_JUMP_MS, eviction waits until this many new sessions confirm it.
MAX_CLOCK_JUMP_MS, CONFIRMATION_SESSIONS = 7 * DAY_MS, 4


class Sessionizer(VisitorStore):
    """Closes a session after `gap_ms` without a click, and retains visitors for `memory_ms`.

    A session with an explicit `session_id` is also emitted after `gap_ms`, but is only paused: a later click
    continues its position and items, and only the new clicks are emitted next time.

    A late click is counted, never dropped. It joins its visitor's open session in arrival order, or starts a
    new one. A session far ahead of stream time is emitted with its timestamps clamped to stream time,
    and its clicks are counted as `misdated`.
    """

    def __init__(self, gap_ms: int = 30 * 60_000, memory_ms: int = 30 * DAY_MS) -> None:
        super().__init__()
        self.gap_ms = gap_ms
        self.memory_ms = max(memory_ms, gap_ms)

    def add_events(self, clicks: Sequence[Click], clocks: Sequence[int] | None = None) -> SessionBatch:
        """Return the session prefixes and refunds of `clicks`, and the sessions closed as stream time advances.

        A caller that merges partitions passes each click's stream time in `clocks`, and calls `advance_time`
        with the watermark.
        """
        batch = SessionBatch()
        prefixes, closed = batch.prefixes, batch.closed
        for index, click in enumerate(clicks):
            if click.type == "impression":
                continue
            if click.user_id or click.visitor_id == "0":
                click = self._strip_shared_ids(click)
            explicit_time = None if clocks is None else clocks[index]
            if click.event_id is not None and not self._register_event_id(
                click.event_id, click.timestamp, explicit_time
            ):
                continue
            if click.type == "view" or click.type == "cart":
                now = self._update_clock(click, explicit_time, closed)
                prefixes.append(self._append_click(click, now, closed))
            else:
                self._add_order_event(click, explicit_time, batch)
        self.counters["clicks"] += len(prefixes)
        return batch

    def add_clicks(
        self, clicks: Sequence[Click], clocks: Sequence[int] | None = None
    ) -> tuple[list[SessionPrefix], list[Session]]:
        """Like `add_events`, for callers that do not count revenue."""
        batch = self.add_events(clicks, clocks)
        return batch.prefixes, batch.closed

    def advance_time(self, timestamp: int) -> list[Session]:
        """Close the sessions that are idle at `timestamp`."""
        closed: list[Session] = []
        self._expire_sessions(timestamp, closed)
        return closed

    def advance_idle_time(self, idle_ms: int) -> list[Session]:
        """Advance event time by `idle_ms` of wall-clock time without clicks, and return the closed sessions."""
        if self.stream_time == MIN_TIMESTAMP:
            return []
        now = self.stream_time + idle_ms
        return self.advance_time(now) + (self.close_all_sessions(now) if idle_ms > self.gap_ms else [])

    def close_all_sessions(self, now: int | None = None) -> list[Session]:
        by_end = sorted(self._sessions.open.items(), key=lambda pair: (pair[1].end, pair[1].sequence_number))
        return [self._close_session(key, now or self._clock.time) for key, _ in by_end]

    def peek_open_sessions(self) -> list[Session]:
        """Return the open sessions as they would be emitted now, without closing them."""
        return [self._build_session(key, session) for key, session in self._sessions.open.items()]

    def get_sizes(self) -> dict[str, int]:
        return {
            "open_sessions": len(self._sessions.open),
            "paused_sessions": len(self._sessions.paused),
            "visitors": len(self._visitors.states),
            "history_events": self._visitors.event_count,
            "event_ids": len(self._event_ids.times),
            "orders": len(self._orders.states),
        }

    def _add_order_event(self, click: Click, explicit_time: int | None, batch: SessionBatch) -> None:
        """Apply a purchase, a refund or a cart removal. Only a new purchase advances stream time."""
        since = (self._clock.time if explicit_time is None else explicit_time) - self.memory_ms
        if click.type == "cart_remove":
            self.counters["cart_removals"] += 1
            self._sessions.remove_from_cart(self._resolve_session_key(click, since), click.item_id, since)
        elif click.type == "refund":
            self.counters["refunds"] += 1
            batch.refunds += self._build_refunds(click, since)
        elif click.order_id and self._orders.has_line(click, since):
            self.counters["repeated_order_lines"] += 1
        else:
            now = self._update_clock(click, explicit_time, batch.closed)
            batch.prefixes.append(prefix := self._append_click(click, now, batch.closed))
            if click.order_id:
                # The first visitor after an idle period is ahead of stream time.
                order_time = max(now, click.timestamp)
                self._orders.add_line(click, prefix.device_id, order_time, since)

    def _build_refunds(self, click: Click, since: int) -> list[Refund]:
        key, order = self._orders.find_order(click, since)
        if order:
            return self._orders.refund_lines(click, key, order)
        if not click.revenue:
            return []
        visitor_id = self._visitors.resolve_device_id(click.visitor_id) or click.session_id or ""
        return [Refund(visitor_id, click.timestamp, click.item_id, click.revenue, click.currency)]

    def _resolve_session_key(self, click: Click, since: int) -> SessionKey:
        user_key = click.user_id and self._find_user_session_key(click)
        return user_key or self._sessions.resolve_key(click, since)

    def _strip_shared_ids(self, click: Click) -> Click:
        user_id, visitor_id = click.user_id, click.visitor_id
        shared_user = user_id if user_id and self._visitors.is_shared(user_id) else ""
        shared_visitor = visitor_id == shared_user or (visitor_id == "0" and self._zero_visitor.is_shared)
        self.counters["shared_visitor"] += bool(shared_user or shared_visitor)
        if shared_user:
            self._visitors.touch_visitor(shared_user, self._clock.time)
            click = msgspec.structs.replace(click, user_id=None)
        return self._zero_visitor.remove_visitor_id(click, self._sequence_number) if shared_visitor else click

    def _register_event_id(self, event_id: str, timestamp: int, explicit_time: int | None) -> bool:
        now = max(self._clock.time, timestamp) if explicit_time is None else explicit_time
        self._out_of_order |= now - self._clock.time > self.gap_ms
        is_new = self._event_ids.add_if_new(event_id, now, now - min(self.memory_ms, DAY_MS))
        self.counters["duplicates"] += not is_new
        return is_new

    def _update_clock(self, click: Click, explicit_time: int | None, closed: list[Session]) -> int:
        """Update the clock with `click`, and return the stream time."""
        clock, previous_time = self._clock, self._clock.time
        if explicit_time is not None:
            if explicit_time < previous_time:
                self._out_of_order = True
            elif explicit_time > previous_time:
                clock.advance_time(explicit_time)
            return explicit_time
        now = clock.observe_click(click.visitor_id or click.session_id or "", click.timestamp, self.gap_ms)
        if now > previous_time:
            heap = self._sessions.expiry_heap
            if now >= self._next_sweep or (heap and heap[0][0] < now - self.gap_ms):
                self._expire_sessions(now, closed)
        elif now < previous_time:
            self.counters["clock_resets"] += 1
            self._next_sweep, self._out_of_order = now, True
            self._sessions.rewind_sessions(now, self.gap_ms)
        return now

    def _append_click(self, click: Click, now: int, closed: list[Session]) -> SessionPrefix:
        timestamp, gap, since = click.timestamp, self.gap_ms, now - self.memory_ms
        sessions = self._sessions
        key = self._resolve_session_key(click, since) if click.user_id else sessions.resolve_key(click, since)
        session = sessions.open.get(key)
        if session is not None and (
            timestamp - session.end > gap
            or (now - session.last_active > gap and now - session.end > gap)
            or (click.user_id and session.has_different_user(click))
        ):
            closed.append(self._close_session(key, now))
            session = None
        if session is None:
            session = self._open_session(key, click, now, closed)
        elif (click.user_id and not session.logged_in) or (click.visitor_id and not session.visitor_id):
            self._link_session(key, session, click)
        if timestamp < session.end or now - timestamp > gap:
            self.counters["late"] += 1
        if timestamp > session.end:
            session.end = timestamp
        if now > session.last_active:
            session.last_active = now
        if click.type == "purchase":
            self._visitors.add_purchase(session, click.item_id)
        session.append_click(click)
        visitor = self._visitors.get_session_owner(session) if session.visitor_id else None
        return SessionPrefix(
            f"{session.token}-{session.position}",
            click,
            session.session_id,
            session.position,
            items=session.items,
            types=session.types,
            times=session.times,
            history=visitor.history if visitor else EMPTY_HISTORY,
            bought=session.bought,
            now=click.timestamp,
            device_id=session.user_id and self._visitors.resolve_device_id(session.visitor_id),
            removed=session.removed,
        )

    def _find_user_session_key(self, click: Click) -> SessionKey | None:
        """Return the key of the user's open session for a server-side event, which has only a `user_id`."""
        user_id = click.user_id or ""
        if (
            user_id == click.visitor_id
            and not click.session_id
            and (user := self._visitors.get_state(user_id))
        ):
            for key in reversed(user.keys):
                if (session := self._sessions.open.get(key)) and session.user_id == user_id:
                    return key
        return None

    def _open_session(self, key: SessionKey, click: Click, now: int, closed: list[Session]) -> SessionState:
        if len(self._sessions.open) >= MAX_OPEN_SESSIONS:
            self.counters["closed_early"] += 1
            closed.append(self._close_session(next(iter(self._sessions.open)), now))
        timestamp, session = click.timestamp, self._sessions.find_session(key, now - self.memory_ms)
        if session is None or session.has_different_user(click):
            earlier = self._visitors.get_state(click.visitor_id or "")
            token = compute_digest(f"{key[0]}\0{click.visitor_id}\0{timestamp}")
            # A redelivered click must not reuse the id of the session that it started before.
            while earlier and token in earlier.session_ids:
                token = compute_digest(token)
            session = SessionState(click.session_id or token, None, token, timestamp, timestamp, now)
        else:
            session.start, session.end, session.last_active = timestamp, timestamp, now
        session.sequence_number = self._sequence_number = self._sequence_number + 1
        self._sessions.add_session(key, session)
        self._zero_visitor.count_session(click, self.gap_ms)
        if click.visitor_id or session.visitor_id:
            self._link_session(key, session, click)
        return session

    def _link_session(self, key: SessionKey, session: SessionState, click: Click) -> None:
        visitors, user_id = self._visitors, click.user_id
        visitor_id = session.visitor_id = session.visitor_id or click.visitor_id or user_id or ""
        now = max(self._clock.clamp_time(session.end, session.last_active), session.last_active)
        for name in (visitor_id, user_id or ""):
            if (known := visitors.get_state(name)) and now - known.last_active > self.memory_ms:
                visitors.remove_visitor(name)
        if user_id and user_id != visitor_id and not visitors.record_login(visitor_id, user_id, now):
            self._sessions.unlink_user(user_id)
            user_id = None
        visitors.link_session(key, session, user_id, now)

    def _build_session(self, key: SessionKey, session: SessionState) -> Session:
        new = slice(session.emitted_position - session.position, None)
        visitor = self._visitors.get_session_owner(session)
        history, later_history = split_history(visitor.history if visitor else EMPTY_HISTORY, session.start)
        return Session(
            session.session_id,
            session.visitor_id,
            list(session.items[new]),
            session.start,
            session.end,
            session.types[new],
            session.times[new],
            history,
            session.user_id,
            session.token,
            compute_source_hash(key[0], session.visitor_id),
            later_history,
        )

    def _close_session(self, key: SessionKey, now: int) -> Session:
        state = self._sessions.open.pop(key)
        session = self._build_session(key, state)
        self.counters["sessions"] += 1
        if (end := self._clock.clamp_time(state.end, max(now, state.last_active))) != state.end:
            self.counters["misdated"] += sum(time - end > DAY_MS for time in session.times)
            session.start, session.end = min(session.start, end), end
            session.times = tuple(min(time, end) for time in session.times)
        state.last_active = max(state.last_active, end)
        if state.visitor_id:
            self._visitors.append_session(state, session.items, session.types)
        if key[0]:
            self._sessions.pause_session(key, state)
        return session

    def _expire_sessions(self, now: int, closed: list[Session]) -> None:
        for key in self._sessions.iter_idle_keys(now, self.gap_ms):
            closed.append(self._close_session(key, now))
        if now < self._next_sweep:
            return
        if now - self._next_sweep > DAY_MS:
            self._handle_clock_jump(now)
        if self._sequence_number >= self._min_sweep_sequence or now - self._clock.time > DAY_MS:
            self._evict_expired(now)
        else:
            self._next_sweep = now

    def _handle_clock_jump(self, now: int) -> None:
        # The first visitor after the jump was recorded with the old stream time.
        for session in self._sessions.open.values():
            for name in filter(None, (session.visitor_id, session.user_id)):
                self._visitors.touch_visitor(name, now)
        if (
            self._next_sweep > MIN_TIMESTAMP
            and now - self._next_sweep > MAX_CLOCK_JUMP_MS
            and self._sequence_number >= self._min_sweep_sequence
        ):
            self._min_sweep_sequence = self._sequence_number + CONFIRMATION_SESSIONS

    def _evict_expired(self, now: int) -> None:
        self._next_sweep = (now // self.gap_ms + 1) * self.gap_ms
        self._sessions.evict_expired(now - self.memory_ms, self._out_of_order)
        self._visitors.evict_expired(now - self.memory_ms)
        self._orders.evict_expired(now - self.memory_ms, self._out_of_order)
        self._event_ids.evict_expired(now - min(self.memory_ms, DAY_MS), self._out_of_order)
        # While one partition is ahead, its sessions are paused out of order.
        self._out_of_order = self._clock.time - now > self.gap_ms
