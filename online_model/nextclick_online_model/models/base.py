"""The base class of all models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nextclick_online_model.arrays import Array, StateDict, extract_state_dict, prefix_state_dicts
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.popularity import Popularity
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.data.sessions import Queries, Sessions, SessionStartQueries
from nextclick_online_model.models.history_baseline import rank_history_items
from nextclick_online_model.settings import ModelSettings

ProgressCallback = Callable[[str], None]
_WARM_START_CLICKS, _WARM_START_BATCH = 500_000, 2048


class Model(ABC):
    """Ranks next items and learns from closed sessions. Every model falls back to bestsellers."""

    def __init__(self, settings: ModelSettings, seed: int) -> None:
        self.settings = settings
        self.random = np.random.default_rng(seed)
        self.popularity = Popularity()

    @abstractmethod
    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        """Return distinct scored items per query, unsorted and of any width. Must not modify the model."""

    def rank_items(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        """Return the top `k` items per query among those set in `allowed_mask` [items]."""
        return self.score_candidates(queries, metadata, k, allowed_mask).select_top_k(
            k, self.popularity.bestsellers, allowed_mask
        )

    def rank_from_history(
        self, start_queries: SessionStartQueries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        """Score candidates from `start_queries.histories`, unsorted, for visitors without an open session."""
        return rank_history_items(start_queries)

    def score_similar_items(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        """Score substitutes for the session's items, in the format of `score_candidates`."""
        return self.score_candidates(queries, metadata, k, allowed_mask)

    def score_co_purchases(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        """Score items purchased with the session's items, in the format of `score_candidates`."""
        return RankedItems.create_empty(len(queries), 0)

    def learn_sessions(self, sessions: Sessions, metadata: ItemMetadata, *, train: bool = True) -> None:
        """Learn one micro-batch. If `train` is false, update the counts and skip gradient steps."""
        self.popularity.add_sessions(sessions, metadata)

    def fit(
        self, sessions: Sessions, validation: Sessions, metadata: ItemMetadata, progress: ProgressCallback
    ) -> None:
        """Train on `sessions` with early stopping on `validation`, which is later in time and is learned last."""
        self.learn_sessions(Sessions.concatenate([sessions, validation]), metadata)

    def get_logged_sessions(self) -> Sessions:
        """Return the most recently learned sessions, oldest first. Empty if the model has no session log."""
        return Sessions.from_lists([])

    def warm_start_from(self, other: "Model", metadata: ItemMetadata) -> None:
        """Train on the sessions logged by `other` and copy its popularity, since those clicks are not redelivered."""
        sessions = other.get_logged_sessions()
        first = sessions.offsets.searchsorted(len(sessions.items) - _WARM_START_CLICKS)
        for batch in sessions.select_rows(np.arange(first, len(sessions))).iter_batches(_WARM_START_BATCH):
            self.learn_sessions(batch, metadata)
        self.popularity.load_state_dict(
            {name: array.copy() for name, array in other.popularity.get_state_dict().items()}, metadata
        )
        self.flush_updates(metadata)

    def drain_losses(self) -> Array:
        """Return the loss of each new session trained on since the previous call."""
        return np.empty(0)

    def get_adaptations(self) -> Sequence[Any]:
        """Return the recorded adaptations to drift, oldest first."""
        return ()

    def wait_for_training(self) -> None:  # noqa: B027
        """Block until no background job reads the most recently passed `ItemMetadata`."""

    def flush_updates(self, metadata: ItemMetadata) -> None:
        """Apply deferred updates, so that rankings reflect all learned sessions, as they do after
        `load_state_dict`.
        """
        self.popularity.rebuild_lists(metadata)

    def evict_items(self, items: Array) -> None:
        """Delete the state of `items`, whose indices will be reused."""
        self.popularity.evict_items(items)

    def evict_values(self, values: Array) -> None:  # noqa: B027
        """Delete the state of the attribute values and words in `values`, whose indices will be reused."""

    def add_items(self, items: Array, metadata: ItemMetadata) -> None:
        """Make new or updated `items` available for ranking. Must not import torch."""
        self.popularity.ensure_capacity(metadata)

    def get_sizes(self) -> dict[str, int]:
        return {}

    def get_state_dict(self) -> StateDict:
        return prefix_state_dicts(popularity=self.popularity.get_state_dict())

    def get_serving_state(self, metadata: ItemMetadata) -> StateDict:
        """Return what inference needs, with derived indexes and without training state. Follows `flush_updates`.

        By default this is the full state, plus the popularity lists.
        """
        return self.get_state_dict() | prefix_state_dicts(popularity=self.popularity.get_serving_state())

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        """Load the output of `get_state_dict`, of `get_serving_state`, or their union.

        Stored indexes are used as they are, because their arrays may be mapped from a shared file.
        """
        self.popularity.load_state_dict(extract_state_dict(state, "popularity"), metadata)
