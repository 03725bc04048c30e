"""Candidates and features for the goals `cart` and `purchase`, from what other sessions carted and bought."""

from functools import partial

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, find_slot, internal_kernel, select_top_k
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.links import get_link_bits, is_link_hidden
from nextclick_online_model.data.popularity import BOUGHT, CARTED, Popularity
from nextclick_online_model.data.ranking import BESTSELLER, NEIGHBOURS, RankedItems
from nextclick_online_model.data.session_log import END, IS_VOTE, ITEM, START, SessionLog
from nextclick_online_model.data.sessions import CART, PURCHASE, VIEW, Queries
from nextclick_online_model.data.votes import (
    ACCUMULATOR_ROWS,
    ScoreAccumulator,
    SessionLogView,
    create_accumulator,
    get_occurrence_range,
    get_or_insert_row,
)
from nextclick_online_model.hybrid.pool import approximate_log
from nextclick_online_model.hybrid.source import SourceOutput

# Each pair is for carts, then purchases: in sessions with the latest item, in sessions with any recent item, and
# in all sessions.
_FEATURES = 7
WITH_LATEST, WITH_RECENT, OVERALL, IS_CONVERSION_GOAL = 0, 2, 4, 6
_CANDIDATES, _TOP_SELLERS = 160, 120
_LOOKED_UP_ITEMS, _CLICKS_PER_ITEM, _VOTE_RADIUS = 4, 200, 20
_SMOOTHING, _BOOST = 0.002, 0.8


class ConversionSource:
    feature_count = _FEATURES

    def __init__(self, popularity: Popularity, log: SessionLog) -> None:
        self._popularity, self._log = popularity, log
        self.is_enabled = True
        self._cached: tuple[Array, Array, Array] | None = None

    def generate_candidates(
        self, queries: Queries, metadata: ItemMetadata, allowed_mask: Array
    ) -> SourceOutput | None:
        if queries.goal == VIEW or self._popularity.only_type is not None or not self.is_enabled:
            return None
        found = RankedItems.create_empty(len(queries), _CANDIDATES)
        features = _find_converted_items(
            queries.sessions.items,
            queries.starts,
            queries.positions,
            SessionLogView.from_log(self._log, 0),
            self._log.types,
            *self._get_top_sellers(),
            found.items,
            found.scores,
            found.reasons,
        )
        return SourceOutput(found, partial(_gather_features, found.items, features))

    def _get_top_sellers(self) -> tuple[Array, Array]:
        """Return the most carted or bought items, and their fractions [n, 2] of all carts and purchases."""
        popularity = self._popularity
        if self._cached is None or self._cached[0] is not popularity.bestsellers:
            counts = np.stack([popularity.get_counts(slice(None), column) for column in (CARTED, BOUGHT)], 1)
            fractions = (counts / (counts.sum(axis=0) + 1)).astype(np.float32)
            items = np.flatnonzero(counts[:, 0]).astype(np.int32)
            items = items[np.argsort(-fractions[items].sum(axis=1), kind="stable")[:_TOP_SELLERS]]
            self._cached = popularity.bestsellers, items, fractions[items]
        return self._cached[1:]


@allocating_kernel
def _find_converted_items(
    clicks: Array,
    starts: Array,
    positions: Array,
    log_view: SessionLogView,
    types: Array,
    top_sellers: Array,
    top_fractions: Array,
    items: Array,
    boosts: Array,
    reasons: Array,
) -> Array:
    """Fill `items`, `boosts` and `reasons` [queries, n], and return their features [queries, n, features]."""
    accumulator, scores = create_accumulator(), np.empty(ACCUMULATOR_ROWS, np.float32)
    features = np.zeros((len(items), items.shape[1], IS_CONVERSION_GOAL), np.float32)
    keys, rows, votes, size = accumulator.keys, accumulator.rows, accumulator.votes, accumulator.size
    for query in range(len(items)):
        keys[:], size[0] = -1, 0
        for click in range(positions[query], starts[query] - 1, -1):
            get_or_insert_row(clicks[click], keys, rows, accumulator.items, votes, size)
        for rank in range(min(size[0], _LOOKED_UP_ITEMS)):
            _count_conversions(rank, log_view, types, accumulator)
        for index, item in enumerate(top_sellers):
            row = get_or_insert_row(item, keys, rows, accumulator.items, votes, size)
            votes[row, OVERALL], votes[row, OVERALL + 1] = top_fractions[index, 0], top_fractions[index, 1]
        for feature in range(OVERALL):
            total = np.float32(10)
            for row in range(size[0]):
                total += votes[row, feature]
            for row in range(size[0]):
                votes[row, feature] /= total
        for row in range(size[0]):
            scores[row] = 0
            for feature in range(WITH_RECENT, IS_CONVERSION_GOAL):
                scores[row] += votes[row, feature] / np.float32(IS_CONVERSION_GOAL - WITH_RECENT)
        for column in range(select_top_k(scores[: size[0]], items.shape[1], accumulator.chosen)):
            row = accumulator.chosen[column]
            items[query, column] = accumulator.items[row]
            boosts[query, column] = _BOOST * approximate_log(1 + scores[row] / _SMOOTHING)
            reasons[query, column] = NEIGHBOURS if votes[row, WITH_RECENT] else BESTSELLER
            for feature in range(IS_CONVERSION_GOAL):
                features[query, column, feature] = 0.6 * approximate_log(1 + votes[row, feature] / _SMOOTHING)
    return features


@internal_kernel
def _count_conversions(
    rank: int, log_view: SessionLogView, types: Array, accumulator: ScoreAccumulator
) -> None:
    """Add votes for the carts and purchases near the latest logged clicks on the item in row `rank`."""
    clicks, votes, anchor_item = log_view.clicks, accumulator.votes, accumulator.items[rank]
    oldest, newest = get_occurrence_range(anchor_item, _CLICKS_PER_ITEM, log_view)
    weight, previous_session = np.float32(1 / (1 + rank)), -1
    for anchor in log_view.occurrences[oldest:newest]:
        if clicks[anchor, START] == previous_session:
            continue
        previous_session, link_bits = clicks[anchor, START], get_link_bits(log_view.links, anchor)
        for click in range(
            max(previous_session, anchor - _VOTE_RADIUS), min(clicks[anchor, END], anchor + _VOTE_RADIUS + 1)
        ):
            if types[click] < CART or clicks[click, ITEM] == anchor_item:
                continue
            if clicks[click, IS_VOTE] and not is_link_hidden(link_bits, click - anchor):
                row = get_or_insert_row(
                    clicks[click, ITEM],
                    accumulator.keys,
                    accumulator.rows,
                    accumulator.items,
                    votes,
                    accumulator.size,
                )
                for offset in range(1 + (types[click] == PURCHASE)):
                    votes[row, WITH_LATEST + offset] += rank == 0
                    votes[row, WITH_RECENT + offset] += weight


@allocating_kernel
def _gather_features(found: Array, features: Array, first: int, items: Array) -> Array:
    out = np.zeros((len(items), _FEATURES, items.shape[1]), np.float32)
    keys, indices = np.empty(512, np.int32), np.empty(512, np.int32)
    for row in range(len(items)):
        keys[:] = -1
        for index, item in enumerate(found[first + row]):
            slot = find_slot(keys, item)
            keys[slot], indices[slot] = item, index
        for column, item in enumerate(items[row]):
            slot = find_slot(keys, item)
            out[row, IS_CONVERSION_GOAL, column] = 1
            for feature in range(IS_CONVERSION_GOAL if keys[slot] >= 0 else 0):
                out[row, feature, column] = features[first + row, indices[slot], feature]
    return out
