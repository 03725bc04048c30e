"""The numpy inference copy of a network. It is updated only between requests."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    StateDict,
    extract_state_dict,
    grow_array,
    pad_spare_rows,
    prefix_state_dicts,
)
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries
from nextclick_online_model.neural.inference.exact_search import search_exact
from nextclick_online_model.neural.networks.batch import NetworkBatch
from nextclick_online_model.neural.networks.embeddings import build_item_bags, has_enough_features
from nextclick_online_model.neural.networks.factory import Architecture, create_network
from nextclick_online_model.neural.ops.numpy_ops import NUMPY_OPS
from nextclick_online_model.settings import ModelSettings

if TYPE_CHECKING:
    from nextclick_online_model.neural.inference.approximate_search import ApproximateIndex

# An index of fewer items is no faster than the exact search.
MIN_INDEXED_ITEMS = 10_000
# The index is rebuilt after about this many updates per vector.
_INDEX_REBUILD_UPDATES = 4


@dataclass
class WeightUpdate:
    """Weights sent from the trainer to the scorer. `vectors` [n, d] belong to the sorted `items` [n]."""

    network: StateDict
    values: Array
    items: Array
    vectors: Array
    losses: Array = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        arrays = (*self.network.values(), self.values, self.vectors, self.losses)
        self.is_finite = all(np.isfinite(array).all() for array in arrays)


def compute_item_vectors(
    tables: StateDict, id_indices: Array, item_values: Array, item_features: Array
) -> Array:
    """Return unit vectors [n, d] from `tables["items"]` and `tables["values"]`."""
    sums = np.zeros((len(id_indices), tables["values"].shape[1]), np.float32)
    for bag in build_item_bags(NUMPY_OPS, id_indices, item_values, item_features):
        NUMPY_OPS.add_rows(sums, tables[bag.table], bag.indices, bag.weights)
    return NUMPY_OPS.normalize_rows(sums)


class NetworkScorer:
    def __init__(self, architecture: Architecture, settings: ModelSettings) -> None:
        self.network = create_network(architecture, settings, 0)
        self.weights = self.network.get_weight_arrays()
        self.values = np.zeros((1, settings.dimensions), np.float32)
        self.item_count = self._updated_count = 0
        self._is_approximate = settings.approximate_search
        self._index: ApproximateIndex | None = None
        self._comparable: Array | None = None
        self._vectors = np.zeros((1, settings.dimensions), np.float32)

    @property
    def vectors(self) -> Array:
        return self._vectors[: self.item_count]

    @property
    def shared_tables(self) -> StateDict:
        """The embedding tables for items that have no id embedding."""
        return {"items": self.values[:1], "values": self.values}

    def apply_update(self, update: WeightUpdate) -> None:
        self.network.load_weights(update.network)
        self.weights, self.values = update.network, update.values
        self.set_vectors(update.items, update.vectors)

    def get_state_dict(self) -> StateDict:
        """Return all that inference needs. The names differ from the trainer's, whose weights can be newer."""
        return prefix_state_dicts(network=self.weights) | {
            "values": self.values,
            "vectors": pad_spare_rows(self.vectors),
            "item_count": np.array([self.item_count]),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Use the arrays of `state` without copying them, since they can be memory-mapped."""
        self.weights, self.values = extract_state_dict(state, "network"), state["values"]
        self.network.load_weights(self.weights)
        self._vectors, self.item_count = state["vectors"], int(state["item_count"][0])
        self._index = self._comparable = None

    def set_vectors(self, items: Array, vectors: Array) -> None:
        """Store `vectors` [n, d] for `items` [n], which must be sorted and distinct."""
        self.item_count = max(self.item_count, int(items.max(initial=-1)) + 1)
        self._comparable = None
        if len(items) == self.item_count > 0:
            self._vectors = vectors
        else:
            self._vectors = grow_array(self._vectors, self.item_count)
            self._vectors[items] = vectors
        self._updated_count += len(items)
        if self._updated_count > _INDEX_REBUILD_UPDATES * self.item_count:
            self._index = None

    def get_comparable_mask(self, metadata: ItemMetadata, allowed_mask: Array) -> Array:
        """Restrict `allowed_mask` to items whose logits are comparable.

        New items with only a category or a brand lie at its centroid, and would fill the top ranks.
        """
        if self._comparable is None:
            self._comparable = metadata.clicked[: self.item_count].copy()
            new = np.flatnonzero(~self._comparable)
            self._comparable[new] = has_enough_features(metadata.item_features[new])
        comparable = allowed_mask[: self.item_count] & self._comparable
        return comparable if comparable.any() else allowed_mask

    def search_items(self, sessions: Array, allowed_mask: Array, k: int) -> tuple[Array, Array]:
        """Return at least the top `k` allowed items per session, and their logits."""
        if not self._is_approximate or self.item_count < MIN_INDEXED_ITEMS:
            return search_exact(sessions, self.vectors, allowed_mask, k)
        from nextclick_online_model.neural.inference.approximate_search import ApproximateIndex

        if self._index is None:
            self._index, self._updated_count = ApproximateIndex(self.vectors), 0
        return self._index.search_items(sessions, self.vectors, allowed_mask, k)

    def encode_queries(self, queries: Queries, metadata: ItemMetadata) -> tuple[Array, NetworkBatch, Array]:
        """Return scaled session vectors [queries, d], the batch, and the logits [pairs] of its history pairs."""
        items = queries.sessions.items
        clicks = self._vectors.take(items, axis=0, mode="clip")
        if len(new := (items >= self.item_count).nonzero()[0]):
            values = queries.values[new]
            clicks[new] = compute_item_vectors(
                self.shared_tables, np.full(len(new), -1, np.int32), values, values[:, :0]
            )
        batch = NetworkBatch.from_queries(queries, self.network.build_layout(NUMPY_OPS, queries, metadata))
        sessions, session_item_logits = self.network(NUMPY_OPS, clicks, self._get_value_embeddings, batch)
        return sessions, batch, session_item_logits

    def _get_value_embeddings(self, indices: Array) -> Array:
        return self.values[np.where(indices < len(self.values) - 1, indices + 1, 0)]
