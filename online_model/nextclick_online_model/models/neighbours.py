"""Session-based k-nearest-neighbour model."""

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    StateDict,
    allocating_kernel,
    extract_state_dict,
    prefix_state_dicts,
    select_top_k,
)
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import NEIGHBOURS, VIEWED, RankedItems
from nextclick_online_model.data.repeats import drop_repeated_transitions
from nextclick_online_model.data.session_log import SessionLog
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.data.votes import (
    ACCUMULATOR_ROWS,
    SIMILAR,
    SessionLogView,
    count_votes,
    create_accumulator,
)
from nextclick_online_model.models.base import Model
from nextclick_online_model.models.co_purchases import rank_co_purchases
from nextclick_online_model.settings import ModelSettings


class NeighbourModel(Model):
    def __init__(self, settings: ModelSettings, seed: int) -> None:
        super().__init__(settings, seed)
        self.log = SessionLog(settings.remembered_clicks)

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        ranking = RankedItems.create_empty(len(queries), min(k, ACCUMULATOR_ROWS))
        query_arrays = (queries.sessions.items, queries.starts, queries.positions)
        _rank_by_votes(
            *query_arrays,
            SessionLogView.from_log(self.log, self.settings.neighbours),
            allowed_mask,
            ranking.items,
            ranking.scores,
            ranking.reasons,
        )
        return ranking

    def learn_sessions(self, sessions: Sessions, metadata: ItemMetadata, *, train: bool = True) -> None:
        self.update_counts(sessions, metadata)

    def update_counts(self, sessions: Sessions, metadata: ItemMetadata) -> Sessions:
        """Update the popularity counts and the log, and return the sessions that a network may learn."""
        self.popularity.add_sessions(sessions, metadata)
        return self.log.add_sessions(drop_repeated_transitions(sessions), metadata.item_count)

    def score_co_purchases(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        return rank_co_purchases(queries, self.log, self.popularity, k, allowed_mask)

    def evict_items(self, items: Array) -> None:
        super().evict_items(items)
        self.log.evict_items(items)

    def get_logged_sessions(self) -> Sessions:
        return self.log.get_sessions()

    def get_sizes(self) -> dict[str, int]:
        return {"remembered_clicks": self.log.size}

    def get_state_dict(self) -> StateDict:
        return super().get_state_dict() | prefix_state_dicts(log=self.log.get_state_dict())

    def get_serving_state(self, metadata: ItemMetadata) -> StateDict:
        return prefix_state_dicts(
            popularity=self.popularity.get_serving_state(), log=self.log.get_serving_state()
        )

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        super().load_state_dict(state, metadata)
        self.log.load_state_dict(extract_state_dict(state, "log"), metadata.item_count)


@allocating_kernel
def _rank_by_votes(
    clicks: Array,
    starts: Array,
    positions: Array,
    log_view: SessionLogView,
    allowed_mask: Array,
    items: Array,
    scores: Array,
    reasons: Array,
) -> None:
    accumulator, fractions = create_accumulator(), np.empty(ACCUMULATOR_ROWS, np.float32)
    for query in range(len(positions)):
        session_item_count = count_votes(
            clicks[starts[query] : positions[query] + 1], log_view, accumulator, np.int64(1)
        )
        size = accumulator.size[0]
        total = 1e-9
        for row in range(size):
            total += accumulator.votes[row, SIMILAR]
        for row in range(size):
            # Neighbour votes underestimate repeat views, so session items get a bonus.
            fraction = accumulator.votes[row, SIMILAR] / total + (
                0.1 / (2 + row) if row < session_item_count else 0
            )
            item = accumulator.items[row]
            fractions[row] = fraction if item >= len(allowed_mask) or allowed_mask[item] else 0
        for index in range(select_top_k(fractions[:size], items.shape[1], accumulator.chosen)):
            row = accumulator.chosen[index]
            if fractions[row] > 0:
                items[query, index], scores[query, index] = accumulator.items[row], fractions[row]
                reasons[query, index] = VIEWED if row < session_item_count else NEIGHBOURS
