"""A standalone neural model: FAPAT, CSPM or a plugin encoder."""

from collections.abc import Callable
from typing import Any

from nextclick_online_model.arrays import Array, StateDict, extract_state_dict, prefix_state_dicts
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.models.base import ProgressCallback
from nextclick_online_model.models.neighbours import NeighbourModel
from nextclick_online_model.neural.source import NetworkSource
from nextclick_online_model.settings import ModelSettings


class NeuralModel(NeighbourModel):
    """Falls back to neighbours until the first training step.

    `encoder` creates a `SessionEncoder` of a given width.
    """

    def __init__(
        self, settings: ModelSettings, seed: int, encoder: Callable[[int], Any] | None = None
    ) -> None:
        super().__init__(settings, seed)
        self.source = NetworkSource(encoder or settings.name, settings, seed, self.log)

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        if self.source.is_trained:
            return self.source.score_candidates(queries, metadata, k, allowed_mask).apply_softmax()
        return super().score_candidates(queries, metadata, k, allowed_mask)

    def learn_sessions(self, sessions: Sessions, metadata: ItemMetadata, *, train: bool = True) -> None:
        self.source.learn_sessions(self.update_counts(sessions, metadata), metadata, train)

    def fit(
        self, sessions: Sessions, validation: Sessions, metadata: ItemMetadata, progress: ProgressCallback
    ) -> None:
        self.source.fit_history(self.update_counts(sessions, metadata), validation, metadata, progress)
        self.source.fit_latest(self.update_counts(validation, metadata), metadata)

    def drain_losses(self) -> Array:
        return self.source.drain_losses()

    def wait_for_training(self) -> None:
        self.source.wait_for_training()

    def flush_updates(self, metadata: ItemMetadata) -> None:
        super().flush_updates(metadata)
        self.source.flush_updates(metadata)

    def add_items(self, items: Array, metadata: ItemMetadata) -> None:
        super().add_items(items, metadata)
        self.source.add_items(items, metadata)

    def evict_items(self, items: Array) -> None:
        super().evict_items(items)
        self.source.evict_items(items)

    def evict_values(self, values: Array) -> None:
        self.source.evict_values(values)

    def get_state_dict(self) -> StateDict:
        return super().get_state_dict() | prefix_state_dicts(neural=self.source.get_state_dict())

    def get_serving_state(self, metadata: ItemMetadata) -> StateDict:
        return super().get_serving_state(metadata) | prefix_state_dicts(
            neural=self.source.get_serving_state()
        )

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        super().load_state_dict(state, metadata)
        self.source.load_state_dict(extract_state_dict(state, "neural"), metadata)
