"""Formats stored visitor state as JSON values, for data access requests."""

from typing import Any

from nextclick_streams.events import CLICK_TYPES, VisitorHistory
from nextclick_streams.sessions.orders import KEY_SEPARATOR, OrderState
from nextclick_streams.sessions.session_table import SessionState
from nextclick_streams.sessions.visitors import VisitorState


def format_visitor(visitor_id: str, visitor: VisitorState) -> dict[str, Any]:
    return {
        "id": visitor_id,
        "last_active": visitor.last_active,
        "user_id": visitor.user_id,
        "devices": list(visitor.devices),
        "shared": visitor.shared,
        "session_ids": list(visitor.session_ids),
        "bought": list(visitor.bought),
        "history": _format_events(visitor.history),
    }


def format_session(session: SessionState, is_open: bool) -> dict[str, Any]:
    return {
        "session_id": session.session_id,
        "visitor_id": session.visitor_id,
        "user_id": session.user_id,
        "open": is_open,
        "events": _format_events(session),
        "removed_from_cart": list(session.removed),
    }


def format_order(key: str, order: OrderState) -> dict[str, Any]:
    return {
        "order_id": key.partition(KEY_SEPARATOR)[0],
        "timestamp": order.timestamp,
        "currency": order.currency,
        "lines": [
            {
                "item_id": line.item_id,
                "revenue": line.revenue,
                "refunded": line.refunded,
                "recommendation_id": line.recommendation_id,
            }
            for line in order.lines.values()
        ],
    }


def _format_events(events: VisitorHistory | SessionState) -> list[dict[str, Any]]:
    return [
        {"item_id": item_id, "type": CLICK_TYPES[type_index], "timestamp": timestamp}
        for item_id, type_index, timestamp in zip(events.items, events.types, events.times, strict=True)
    ]
