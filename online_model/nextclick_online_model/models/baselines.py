"""Popularity and repeat baselines."""

import numpy as np

from nextclick_online_model.arrays import Array, kernel
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import VIEWED, RankedItems
from nextclick_online_model.data.sessions import Queries, SessionStartQueries
from nextclick_online_model.models.base import Model
from nextclick_online_model.settings import CONTEXT


class PopularityModel(Model):
    """Ranks items by decayed popularity, independent of the session."""

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        return RankedItems.create_empty(len(queries), 0)

    def rank_from_history(
        self, start_queries: SessionStartQueries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        return RankedItems.create_empty(len(start_queries), 0)

    def rank_items(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        ranking = super().rank_items(queries, metadata, k, allowed_mask)
        ranking.scores[:] = (ranking.items >= 0) / np.arange(1, k + 1)
        return ranking


class RepeatModel(Model):
    """Ranks the session's items, most recent first."""

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        return rank_by_recency(queries)


def rank_by_recency(queries: Queries) -> RankedItems:
    ranking = RankedItems.create_empty(len(queries), CONTEXT)
    write_session_items(queries.sessions.items, queries.starts, queries.positions, ranking.items)
    ranking.scores[:] = 1 / np.arange(1, CONTEXT + 1)
    ranking.reasons[:] = VIEWED
    return ranking


@kernel
def write_session_items(items: Array, starts: Array, positions: Array, session_items: Array) -> None:
    """Write each query's distinct items to `session_items` [queries, CONTEXT], indexed by distance from the last
    click.
    """
    for row in range(len(positions)):
        for distance in range(positions[row] - starts[row] + 1):
            item = items[positions[row] - distance]
            listed = False
            for later in range(distance):
                listed |= session_items[row, later] == item
            if not listed:
                session_items[row, distance] = item
