"""Builds each kind of recommendation list from any model, and corrects the reason codes."""

from dataclasses import replace

import numpy as np

from nextclick_online_model.arrays import Array, kernel
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.popularity import BOUGHT, MIDDLE, POPULARITY_THRESHOLD, Popularity
from nextclick_online_model.data.ranking import (
    BESTSELLER,
    LISTED,
    MOST_BOUGHT,
    MOST_VIEWED,
    RISING,
    SELDOM_VIEWED,
    SHARES_VALUE,
    SHARES_VALUE_ONLY,
    RankedItems,
)
from nextclick_online_model.data.sessions import HistoryBatch, Queries, SessionStartQueries
from nextclick_online_model.models.base import Model
from nextclick_online_model.models.baselines import rank_by_recency
from nextclick_online_model.settings import CONTEXT, Kind


def rank_for_sessions(
    model: Model, kind: Kind, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
) -> RankedItems:
    """Rank items for `kind` `next`, `similar` or `together`. The last two exclude the session's items."""
    depth, bestsellers = k if kind == "next" else k + CONTEXT, model.popularity.bestsellers
    if kind == "next":
        found = model.rank_items(queries, metadata, depth, allowed_mask)
    elif kind == "similar":
        found = model.score_similar_items(queries, metadata, depth, allowed_mask).select_top_k(
            depth, bestsellers, allowed_mask
        )
    else:
        bought = model.score_co_purchases(queries, metadata, depth, allowed_mask)
        found = _append_ranking(
            bought, model.rank_items(queries, metadata, depth, allowed_mask)
        ).select_top_k(depth, bestsellers, allowed_mask)
    is_cold_start = np.empty(len(queries.positions), np.bool_)
    query_arrays = (queries.sessions.items, queries.values, queries.starts, queries.positions)
    if _mark_cold_start_queries(*query_arrays, metadata.clicked, metadata.item_features, is_cold_start):
        cold_start = np.flatnonzero(is_cold_start)
        fallback = _rank_cold_start_queries(
            model, replace(queries, positions=queries.positions[cold_start]), metadata, depth, allowed_mask
        )
        found.items[cold_start], found.scores[cold_start], found.reasons[cold_start] = (
            fallback.items,
            fallback.scores,
            fallback.reasons,
        )
    return found if kind == "next" else _exclude_session_items(found, queries, k)


@kernel
def _mark_cold_start_queries(
    items: Array,
    values: Array,
    starts: Array,
    positions: Array,
    clicked: Array,
    features: Array,
    is_cold_start: Array,
) -> int:
    """Set `is_cold_start` for the queries in which no item has clicks or metadata, and return their count."""
    count = 0
    for query in range(len(positions)):
        known = False
        for click in range(starts[query], positions[query] + 1):
            item = items[click]
            known = item < len(clicked) and (
                clicked[item] or (features.shape[1] > 0 and features[item, 0] >= 0)
            )
            for value in values[click]:
                known |= value >= 0
            if known:
                break
        is_cold_start[query] = not known
        count += not known
    return count


def _rank_cold_start_queries(
    model: Model, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
) -> RankedItems:
    sessions = queries.sessions
    histories = (sessions.histories or HistoryBatch.create_empty(len(sessions))).select_rows(
        queries.session_indices
    )
    history_ranking = rank_for_session_starts(
        model,
        SessionStartQueries(histories, sessions.times[queries.positions], queries.goal),
        metadata,
        k,
        allowed_mask,
    )
    return _append_ranking(rank_by_recency(queries), history_ranking).select_top_k(
        k, model.popularity.bestsellers, allowed_mask
    )


def _exclude_session_items(found: RankedItems, queries: Queries, k: int) -> RankedItems:
    in_session = (found.items[:, :, None] == rank_by_recency(queries).items[:, None, :]).any(axis=2)
    found.items[in_session] = -1
    indices = np.arange(len(in_session))[:, None], in_session.argsort(axis=1, kind="stable")[:, :k]
    return RankedItems(found.items[indices], found.scores[indices], found.reasons[indices])


def _append_ranking(first: RankedItems, second: RankedItems) -> RankedItems:
    min_score = np.where(first.items >= 0, first.scores, 1).min(axis=1, initial=1, keepdims=True)
    scale = min_score / (2 * second.scores.max(axis=1, initial=1, keepdims=True))
    return RankedItems.concatenate_columns(
        [first, RankedItems(second.items, second.scores * scale, second.reasons)]
    )


def rank_for_session_starts(
    model: Model, start_queries: SessionStartQueries, metadata: ItemMetadata, k: int, allowed_mask: Array
) -> RankedItems:
    return model.rank_from_history(start_queries, metadata, k, allowed_mask).select_top_k(
        k, model.popularity.bestsellers, allowed_mask
    )


def rank_globally(popularity: Popularity, kind: Kind, rows: int, k: int, allowed_mask: Array) -> RankedItems:
    """Rank items for `kind` `bestsellers` or `trending`. Other kinds get the fallback list."""
    items, scores, reason = np.empty(0, np.int32), np.empty(0), BESTSELLER
    if kind == "trending":
        (items, scores), reason = popularity.find_trending_items(), RISING
    elif kind == "bestsellers":
        column, reason = (
            (BOUGHT, MOST_BOUGHT) if popularity.weights[:, BOUGHT].any() else (MIDDLE, MOST_VIEWED)
        )
        items = popularity.sort_items(column)
        scores = popularity.get_counts(items, column)
    chosen = np.flatnonzero(allowed_mask[items])[:k]
    listed = RankedItems.from_shared_items(1, items[chosen], scores[chosen] / scores.sum(), reason)
    return listed.select_top_k(k, popularity.bestsellers, allowed_mask).select_rows(np.zeros(rows, np.int64))


def correct_reasons(ranking: RankedItems, popularity: Popularity) -> None:
    """Replace popularity reasons on items whose decayed visitor count is at most `POPULARITY_THRESHOLD`."""
    _replace_popularity_reasons(
        ranking.items, ranking.reasons, popularity.weights, POPULARITY_THRESHOLD / popularity.unit[MIDDLE]
    )


@kernel
def _replace_popularity_reasons(items: Array, reasons: Array, weights: Array, threshold: float) -> None:
    for row in range(len(items)):
        for column in range(items.shape[1]):
            item, reason = items[row, column], reasons[row, column]
            if reason in (BESTSELLER, MOST_VIEWED, SHARES_VALUE):
                weight = weights[item, MIDDLE] if 0 <= item < len(weights) else 0.0
                if weight <= threshold:
                    rare = SELDOM_VIEWED if weight > 0 else LISTED
                    reasons[row, column] = SHARES_VALUE_ONLY if reason == SHARES_VALUE else rare
