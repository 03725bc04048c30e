"""Queries, deletes and transfers the sessionizer's state by visitor."""

from collections.abc import Iterable
from typing import Any

from nextclick_streams.events import EMPTY_HISTORY, Context
from nextclick_streams.sessions.clock import MIN_TIMESTAMP
from nextclick_streams.sessions.orders import OrderState
from nextclick_streams.sessions.session_table import SessionState
from nextclick_streams.sessions.store import SessionStore
from nextclick_streams.sessions.visitor_data import format_order, format_session, format_visitor
from nextclick_streams.sessions.visitors import VisitorRecord


class VisitorStore(SessionStore):
    @property
    def stream_time(self) -> int:
        """The stream time, or the first visitor's event time until a second visitor is seen."""
        return self._clock.last_time if self._clock.time == MIN_TIMESTAMP else self._clock.time

    def has_visitor(self, visitor_id: str) -> bool:
        return visitor_id in self._visitors.states or self._find_latest_open_session(visitor_id) is not None

    def get_context(self, visitor_id: str) -> Context:
        """Return the latest open session and history of `visitor_id`, which is the session id for anonymous
        clicks.
        """
        if visitor_id == "0" and self._zero_visitor.is_shared:
            return Context()
        if session := self._find_latest_open_session(visitor_id):
            visitor = self._visitors.get_session_owner(session)
            return Context(
                items=session.items,
                types=session.types,
                times=session.times,
                history=visitor.history if visitor else EMPTY_HISTORY,
                bought=session.bought,
                now=session.times[-1],
                device_id=session.user_id and self._visitors.resolve_device_id(session.visitor_id),
                removed=session.removed,
            )
        if visitor := self._visitors.get_state(self._visitors.resolve_user_id(visitor_id)):
            return Context(
                history=visitor.history,
                bought=visitor.bought,
                now=max(self.stream_time, visitor.last_active),
                device_id=self._visitors.resolve_device_id(visitor_id),
            )
        return Context()

    def get_visitor_data(self, visitor_id: str) -> dict[str, list[dict[str, Any]]]:
        """Return all that `delete_visitor` would delete, as JSON values. Every list is empty for an unknown id."""
        linked_ids = self.get_linked_ids(visitor_id)
        ids, visitors, orders = set(linked_ids), self._visitors.states, self._orders
        return {
            "visitors": [format_visitor(name, visitors[name]) for name in linked_ids if name in visitors],
            "sessions": [
                format_session(session, key in self._sessions.open)
                for key, session in self._sessions.find_visitor_sessions(ids).items()
            ],
            "orders": [format_order(name, orders.states[name]) for name in orders.find_keys(ids)[0]],
        }

    def get_linked_ids(self, visitor_id: str) -> list[str]:
        """Return `visitor_id` and the ids that `delete_visitor` deletes with it."""
        return self._visitors.get_linked_ids(visitor_id)

    def is_referenced_by_others(self, visitor_id: str) -> bool:
        """Return whether deleting `visitor_id` modifies the records of other visitors."""
        ids = set(self.get_linked_ids(visitor_id))
        own_keys, other_keys = self._orders.find_keys(ids)
        records: list[SessionState | OrderState] = [
            *self._sessions.find_visitor_sessions(ids).values(),
            *map(self._orders.states.__getitem__, own_keys),
        ]
        return bool(other_keys or self._visitors.find_referencing_ids(ids)) or any(
            (owner := record.user_id or record.visitor_id) and owner not in ids for record in records
        )

    def delete_visitor(self, visitor_id: str) -> list[str]:
        """Delete all state of `visitor_id` without emitting its sessions. Return their session ids."""
        ids = set(self.get_linked_ids(visitor_id))
        session_ids = self._sessions.delete_visitors(ids)
        for visitor in filter(None, map(self._visitors.get_state, sorted(ids))):
            session_ids += visitor.session_ids
        self._visitors.unlink_ids(ids, set(session_ids))
        self._orders.delete_visitors(ids)
        for name in ids:
            self._visitors.remove_visitor(name)
        return list(dict.fromkeys(session_ids))

    def export_visitors(self, visitor_ids: Iterable[str] | None = None) -> list[VisitorRecord]:
        """Return the records of `visitor_ids`, or of all visitors, for `merge_visitors`."""
        visitors = self._visitors.states
        return [
            VisitorRecord(name, visitors[name])
            for name in (visitors if visitor_ids is None else visitor_ids)
            if name in visitors
        ]

    def merge_visitors(self, records: Iterable[VisitorRecord]) -> None:
        for record in records:
            self._visitors.merge_record(record)

    def drain_changed_users(self) -> list[str]:
        """Return the user ids linked or active since the last call. The first call enables tracking."""
        changed, self._visitors.changed_users = self._visitors.changed_users, set()
        return sorted(changed or ())

    def _find_latest_open_session(self, visitor_id: str) -> SessionState | None:
        visitor = self._visitors.get_state(visitor_id)
        keys = [(visitor_id, ""), *(visitor.keys if visitor else ()), ("", visitor_id)]
        sessions = [
            session
            for session in filter(None, map(self._sessions.open.get, keys))
            if visitor_id in (session.visitor_id or session.session_id, session.user_id)
        ]
        return max(sessions, key=lambda session: (session.last_active, session.end), default=None)
