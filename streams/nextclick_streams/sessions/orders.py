"""Recent orders, so that a repeated order line counts once and a refund reverses no more than was paid."""

from collections import OrderedDict
from collections.abc import Iterable, Set

from msgspec import Struct

from nextclick_streams.events import Click, Refund
from nextclick_streams.sessions.event_ids import compute_digest
from nextclick_streams.sessions.owner_index import OwnerIndex, sort_in_place

MAX_ORDER_LINES = 2_000_000  # in all orders
KEY_SEPARATOR = "\0"


class OrderLine(Struct, array_like=True, gc=False):
    item_id: str
    revenue: float
    refunded: float = 0.0
    recommendation_id: str | None = None


class OrderState(Struct, array_like=True, gc=False):
    visitor_id: str  # the session id if the purchase had no visitor id
    user_id: str | None
    device_id: str | None
    timestamp: int
    last_active: int  # stream time at the first line
    currency: str | None
    lines: dict[str, OrderLine]


class OrderTable:
    """Orders by key, oldest first. Ids are global, since a confirmation page can be reopened on another device."""

    def __init__(self, states: Iterable[tuple[str, OrderState]] = ()) -> None:
        self.states = OrderedDict(sorted(states, key=lambda pair: pair[1].last_active))
        self.owner_index = OwnerIndex(
            self.states, lambda _, order: {order.visitor_id, order.user_id, order.device_id}
        )
        self.line_count = sum(len(order.lines) for order in self.states.values())
        # Keys changed or removed since the last save. None disables change tracking.
        self.changed: set[str] | None = None

    def find_order(self, click: Click, since: int) -> tuple[str, OrderState | None]:
        """Return the key and the order of `click`, ignoring one placed before `since`, even if not yet evicted."""
        key = click.order_id or ""
        order = self.states.get(key)
        # Some shops number orders per customer, so two logged-in users never share an order.
        if (
            order
            and order.last_active >= since
            and order.user_id
            and click.user_id not in (None, order.user_id)
        ):
            order = self.states.get(key := f"{key}{KEY_SEPARATOR}{compute_digest(click.user_id or '')}")
        return key, order if order and order.last_active >= since else None

    def has_line(self, click: Click, since: int) -> bool:
        order = self.find_order(click, since)[1]
        return order is not None and (click.order_line or click.item_id) in order.lines

    def add_line(self, click: Click, device_id: str | None, now: int, since: int) -> None:
        key, order = self.find_order(click, since)
        if order is None:
            self._remove_order(key)
            visitor_id = click.visitor_id or click.session_id or ""
            order = OrderState(visitor_id, click.user_id, device_id, click.timestamp, now, click.currency, {})
            self.states[key] = order
            self.owner_index.add_key(key)
        line = OrderLine(click.item_id, click.revenue or 0.0, 0.0, click.recommendation_id)
        order.lines[click.order_line or click.item_id] = line
        self.line_count += 1
        self._record_change(key)
        while self.line_count > MAX_ORDER_LINES:
            self._remove_order(next(iter(self.states)))

    def refund_lines(self, click: Click, key: str, order: OrderState) -> list[Refund]:
        """Refund `click.revenue`, or else all that remains, in proportion over the lines that `click` names."""
        lines = [line for line in order.lines.values() if click.item_id in ("", line.item_id)]
        remaining = sum(line.revenue - line.refunded for line in lines)
        # An amount in another currency says nothing about the fraction that was refunded.
        is_comparable = None in (click.currency, order.currency) or click.currency == order.currency
        if remaining <= 0 or click.revenue == 0:
            return []
        fraction = min(click.revenue / remaining, 1.0) if click.revenue and is_comparable else 1.0
        refunds = []
        for line in lines:
            if (amount := (line.revenue - line.refunded) * fraction) > 0:
                line.refunded = line.revenue if fraction == 1 else line.refunded + amount
                refunds.append(
                    Refund(
                        order.device_id or order.visitor_id,
                        click.timestamp,
                        line.item_id,
                        amount,
                        order.currency,
                        order.timestamp,
                        line.recommendation_id,
                    )
                )
        self._record_change(key)
        return refunds

    def find_keys(self, visitor_ids: Set[str]) -> tuple[list[str], list[str]]:
        """Return the keys of the orders of `visitor_ids`, and of other orders that name one as their device."""
        own_keys, other_keys = list[str](), list[str]()
        for key in self.owner_index.find_keys(visitor_ids):
            order = self.states[key]
            is_own = order.visitor_id in visitor_ids or order.user_id in visitor_ids
            (own_keys if is_own else other_keys).append(key)
        return own_keys, other_keys

    def delete_visitors(self, visitor_ids: Set[str]) -> None:
        own_keys, other_keys = self.find_keys(visitor_ids)
        for key in own_keys:
            self._remove_order(key)
        for key in other_keys:
            self.states[key].device_id = None
            self._record_change(key)

    def evict_expired(self, before: int, reorder: bool) -> None:
        if reorder:
            sort_in_place(self.states, lambda order: order.last_active)
        while self.states and self.states[oldest := next(iter(self.states))].last_active < before:
            self._remove_order(oldest)

    def _remove_order(self, key: str) -> None:
        if order := self.states.pop(key, None):
            self.line_count -= len(order.lines)
            self._record_change(key)

    def _record_change(self, key: str) -> None:
        if self.changed is not None:
            self.changed.add(key)
