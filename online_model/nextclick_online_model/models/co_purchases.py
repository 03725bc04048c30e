"""Scores items by co-purchase with the session's items."""

import numpy as np

from nextclick_online_model.arrays import Array, compute_unique, expand_ranges
from nextclick_online_model.data.links import FREQUENT, REPURCHASED
from nextclick_online_model.data.popularity import LONG, Popularity
from nextclick_online_model.data.ranking import BOUGHT_TOGETHER, RankedItems
from nextclick_online_model.data.session_log import END, ITEM, START, SessionLog
from nextclick_online_model.data.sessions import PURCHASE, Queries

_LOOKED_UP_ITEMS = 10
_MIN_BUYERS = 2
_CLICKS_PER_ITEM, _ORDERS_PER_ITEM = 20_000, 300
# Without this discount, items that occur in most orders would rank first for every query.
_POPULARITY_DISCOUNT = 0.25


def rank_co_purchases(
    queries: Queries, log: SessionLog, popularity: Popularity, k: int, allowed_mask: Array
) -> RankedItems:
    ranking = RankedItems.create_empty(len(queries), k)
    ranking.reasons[:] = BOUGHT_TOGETHER
    for query in range(len(queries)):
        session_items = compute_unique(queries.get_session_items(query)[-_LOOKED_UP_ITEMS:])
        partners, weights = map(
            np.concatenate, zip(*(_find_co_purchases(item, log) for item in session_items), strict=True)
        )
        items, indices = np.unique(partners, return_inverse=True)
        scores = (
            np.bincount(indices, weights) / (1 + popularity.get_counts(items, LONG)) ** _POPULARITY_DISCOUNT
        )
        best = np.argsort(-scores, kind="stable")
        best = best[allowed_mask[items[best]]][:k]
        ranking.items[query, : len(best)], ranking.scores[query, : len(best)] = items[best], scores[best]
    return ranking


def _find_co_purchases(item: int, log: SessionLog) -> tuple[Array, Array]:
    """Return the items in the recent orders that contain `item`, and their weights, which decrease with order
    size.
    """
    clicks = log.get_latest_clicks(item, _CLICKS_PER_ITEM)
    starts = compute_unique(log.clicks[clicks[log.types[clicks] == PURCHASE], START])[-_ORDERS_PER_ITEM:]
    events = expand_ranges(starts, log.clicks[starts, END] - starts)
    events = events[log.types[events] == PURCHASE]
    bought = log.clicks[events].astype(np.int64)
    lines, first_events = np.unique(bought[:, START] << 32 | bought[:, ITEM], return_index=True)
    orders, partners = np.divmod(lines, 1 << 32)
    _, indices, sizes = np.unique(orders, return_inverse=True, return_counts=True)
    weights = 1 / (np.sqrt(sizes[indices]) * (len(starts) + 5))
    if not log.hides_links or not len(lines):
        return partners, weights
    flags = log.links[events[first_events]]
    flags &= flags[partners == item][indices]
    # At most one of a visitor's orders with both items has a first purchase of either.
    _, indices = np.unique(partners, return_inverse=True)
    buyer_counts = np.bincount(indices, flags & REPURCHASED == 0)
    is_counted = (buyer_counts[indices] >= _MIN_BUYERS) & (flags & FREQUENT == 0)
    return partners[is_counted], weights[is_counted]
