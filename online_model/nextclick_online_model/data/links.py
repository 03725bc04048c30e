"""Decides which links between two events of a session the models may use.

A link between two purchased items is hidden until another visitor has bought both, so that no list shows one
customer's order. Any link is hidden once the visitor has had both items in `MAX_COUNTED_SESSIONS` earlier
sessions, which bounds the votes of one visitor.

Each event has an int64 of link bits: bit `LINK_RADIUS + offset` hides its link to the event at that offset.
"""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, find_slot, inline_kernel, prefetch_row
from nextclick_online_model.data.sessions import PURCHASE, HistoryBatch, Sessions

# Columns of the session log's `clicks` and `blocks`.
ITEM, START, END, IS_VOTE = range(4)
FIRST, COUNT, CAPACITY, OLDEST, NEWEST = range(5)

LINK_RADIUS = 30
# The bits above the offsets describe the event's item: the session purchases it, the visitor purchased it before,
# and it occurs in `MAX_COUNTED_SESSIONS` earlier sessions. The last is the sign bit.
FLAG_SHIFT = 2 * LINK_RADIUS + 1
PURCHASED, REPURCHASED, FREQUENT = 1 << FLAG_SHIFT, 2 << FLAG_SHIFT, -4 << FLAG_SHIFT
# Regular customers repeat their orders, and that predicts the next one.
MAX_COUNTED_SESSIONS = 4
# The search for an earlier buyer reads this many of an item's latest clicks, and at most this many orders.
_SEARCHED_CLICKS, _SEARCHED_ORDERS = 2000, 300
_ORDER_SLOT_BITS = 16


@inline_kernel
def is_link_hidden(link_bits: int, offset: int) -> bool:
    """`offset` is at most `LINK_RADIUS` in magnitude."""
    return bool(link_bits >> (LINK_RADIUS + offset) & 1)


@inline_kernel
def get_link_bits(links: Array, click: int) -> int:
    """`links` is empty while no event has a flag."""
    return links[click] if len(links) else 0


def compute_event_flags(sessions: Sessions) -> Array:
    """Return the flag bits of each event."""
    flags = np.zeros(len(sessions.items), np.int64)
    if sessions.histories is not None or sessions.types.any():
        past = sessions.histories or HistoryBatch.create_empty(len(sessions))
        _set_flags(
            sessions.items,
            sessions.types,
            sessions.offsets,
            past.items,
            past.types,
            past.times,
            past.starts,
            past.ends,
            MAX_COUNTED_SESSIONS,
            flags,
        )
    return flags


@allocating_kernel
def _set_flags(
    items: Array,
    types: Array,
    offsets: Array,
    past_items: Array,
    past_types: Array,
    past_times: Array,
    starts: Array,
    ends: Array,
    max_sessions: int,
    flags: Array,
) -> None:
    for session in range(len(starts)):
        first, end, size = offsets[session], offsets[session + 1], 8
        while size < 2 * (end - first):
            size *= 2
        keys, item_flags = np.full(size, -1, np.int64), np.zeros(size, np.int64)
        session_counts, latest_times = np.zeros(size, np.int64), np.full(size, -1, np.int64)
        for event in range(first, end):
            slot = find_slot(keys, items[event])
            keys[slot] = items[event]
            item_flags[slot] |= PURCHASED * (types[event] == PURCHASE)
        for event in range(starts[session], ends[session]):
            slot = find_slot(keys, past_items[event])
            session_counts[slot] += past_times[event] != latest_times[slot]
            latest_times[slot] = past_times[event]
            item_flags[slot] |= REPURCHASED * (past_types[event] == PURCHASE)
            item_flags[slot] |= FREQUENT * (session_counts[slot] >= max_sessions)
        for event in range(first, end):
            flags[event] = item_flags[find_slot(keys, items[event])]


@allocating_kernel
def hide_links(clicks: Array, blocks: Array, occurrences: Array, links: Array, start: int, end: int) -> None:
    """Set the offset bits of `links[start:end]` from their flags. Those clicks must be indexed."""
    # A direct-mapped cache by earlier order: its start, the last click that found it, and the distances from that
    # click to the others that did, all and as first purchases. A collision can only leave a link hidden.
    orders = np.empty((0, 4), np.int64)
    for click in range(start, end):
        flags = links[click]
        if not flags & (PURCHASED | FREQUENT):
            continue
        one_buyer = two_buyers = 0
        if flags & PURCHASED:
            if not len(orders):
                orders = np.zeros((1 << _ORDER_SLOT_BITS, 4), np.int64)
            block = blocks[clicks[click, ITEM]]
            item_clicks = occurrences[block[FIRST] : block[FIRST] + block[COUNT]]
            one_buyer, two_buyers = _find_earlier_buyers(clicks, item_clicks, links, click, orders)
        for distance in range(1, min(LINK_RADIUS, click - clicks[click, START]) + 1):
            shared = links[click - distance] & flags
            # If the visitor bought both items before, one of the earlier buyers may be this visitor.
            confirmed = two_buyers if shared & REPURCHASED else one_buyer
            is_hidden = shared & FREQUENT or (shared & PURCHASED and not confirmed >> distance & 1)
            if is_hidden and clicks[click - distance, ITEM] != clicks[click, ITEM]:
                links[click] |= 1 << (LINK_RADIUS - distance)
                links[click - distance] |= 1 << (LINK_RADIUS + distance)


@inline_kernel
def _find_earlier_buyers(
    clicks: Array, item_clicks: Array, links: Array, click: int, orders: Array
) -> tuple[int, int]:
    """Return masks with bit d set if at least one, and at least two, visitors bought the items of `click` and
    `click - d` in one earlier session.
    """
    session_start, low, high = clicks[click, START], 0, len(item_clicks)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if item_clicks[middle] < session_start else (low, middle)
    any_order = one_buyer = two_buyers = order_count = 0
    previous_order = -1
    for index in range(low - 1, max(low - _SEARCHED_CLICKS, 0) - 1, -1):
        prefetch_row(links, item_clicks[max(index - 8, 0)])
        flags = links[item_clicks[index]]
        if not flags & PURCHASED or clicks[item_clicks[index], START] == previous_order:
            continue
        order = previous_order = clicks[item_clicks[index], START]
        slot = (order * 2654435761 & 0xFFFFFFFF) >> (32 - _ORDER_SLOT_BITS)
        distances = first_purchases = 0
        if orders[slot, 0] == order and orders[slot, 1] >= max(session_start, click - LINK_RADIUS):
            distances = (orders[slot, 2] & (1 << LINK_RADIUS) - 1) << (click - orders[slot, 1])
            first_purchases = (orders[slot, 3] & (1 << LINK_RADIUS) - 1) << (click - orders[slot, 1])
        is_first_purchase = not flags & REPURCHASED
        orders[slot, 0], orders[slot, 1] = order, click
        orders[slot, 2], orders[slot, 3] = distances | 1, first_purchases | is_first_purchase
        # At most one of a visitor's orders with both items has a first purchase of either.
        new_buyer = distances if is_first_purchase else first_purchases
        any_order, one_buyer, two_buyers = (
            any_order | distances,
            one_buyer | new_buyer,
            two_buyers | one_buyer & new_buyer,
        )
        order_count += 1
        if order_count == _SEARCHED_ORDERS:
            break
    return any_order, two_buyers


@allocating_kernel
def find_isolated_purchases(clicks: Array, links: Array, start: int, end: int) -> Array:
    """Return a mask of the clicks on purchased items that have links to other purchased items, all of them hidden."""
    isolated = np.zeros(end - start, np.bool_)
    for click in range(start, end):
        if links[click] & PURCHASED:
            for other in range(
                max(clicks[click, START], click - LINK_RADIUS),
                min(clicks[click, END], click + LINK_RADIUS + 1),
            ):
                if links[other] & PURCHASED and clicks[other, ITEM] != clicks[click, ITEM]:
                    isolated[click - start] = is_link_hidden(links[click], other - click)
                    if not isolated[click - start]:
                        break
    return isolated
