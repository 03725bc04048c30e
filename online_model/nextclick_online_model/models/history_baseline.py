"""Ranks a returning visitor's history items by frequency and recency, without training."""

import numpy as np

from nextclick_online_model.arrays import Array
from nextclick_online_model.data.popularity import DAY_MS
from nextclick_online_model.data.ranking import BOUGHT_BEFORE, VIEWED_BEFORE, RankedItems
from nextclick_online_model.data.sessions import PURCHASE, SessionStartQueries

_HALF_LIFE_MS = 30 * DAY_MS


def rank_history_items(start_queries: SessionStartQueries) -> RankedItems:
    histories = start_queries.histories
    ranking = RankedItems.create_empty(
        len(start_queries), int((histories.ends - histories.starts).max(initial=0))
    )
    for row, events in enumerate(map(slice, histories.starts, histories.ends)):
        items, indices = np.unique(histories.items[events], return_inverse=True)
        weights = _compute_recency_weights(histories.times[events]) * (
            1 + (histories.types[events] >= start_queries.goal)
        )
        bought = np.bincount(indices, histories.types[events] == PURCHASE) > 0
        ranking.items[row, : len(items)] = items
        ranking.scores[row, : len(items)] = np.bincount(indices, weights) / weights.sum()
        ranking.reasons[row, : len(items)] = np.where(bought, BOUGHT_BEFORE, VIEWED_BEFORE)
    return ranking


def _compute_recency_weights(times: Array) -> Array:
    return 1 / (1 + (times.max(initial=0) - times) / _HALF_LIFE_MS)
